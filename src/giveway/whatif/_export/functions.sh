set -euf

say() { printf '%s\n' "$*"; }
stop() { printf 'Stopped: %s\n' "$*" >&2; exit 1; }
show() { sacctmgr --noheader --parsable2 show "$@"; }
associations() { show assoc cluster="$cluster" "$@"; }

# sacctmgr fails when it has nothing to do, and succeeds when it turns down a default QOS.
change() {
    status=0
    said=$(sacctmgr --immediate "$@" 2>&1) || status=$?
    case $status:$said in
        *"access to their default qos"*) ;;
        0:* | *"Nothing new added"* | *"Nothing added"* | *"Nothing modified"*) return 0 ;;
        *"Already existing"* | *"Data has not changed"* | *"didn't affect anything"*) return 0 ;;
    esac
    stop "sacctmgr $*
$said
The steps before this one are done. Mend the cause, and run the script again."
}

# rights ASSOCIATIONS prints lines of a user, an account, and a QOS that the user may use in it.
rights() {
    say "$1" |
        awk -F'|' '$2 != "" { n = split($4, qos, ","); while (n) print $2, $1, qos[n--] }' | sort -u
}

# begin RESOURCE... makes sure that Slurm can take the settings, before any is changed.
begin() {
    for program in sacctmgr scontrol squeue sacct; do
        command -v "$program" >/dev/null || stop "$program is not on PATH. Nothing was changed."
    done
    config=$(scontrol show config) || stop "slurmctld does not answer. Nothing was changed."
    cluster=$(say "$config" | awk '$1 == "ClusterName" { print $3 }')
    tracked=$(show tres format=type,name) || stop "this needs slurmdbd. Nothing was changed."
    for resource; do
        say "$tracked" | tr '|' / | grep -Fqx "$resource" || stop "Slurm does not track $resource.
Add it to AccountingStorageTRES in slurm.conf, and restart slurmctld. Nothing was changed.
If it is a type of GPU, the policy has to spell it as this does: sinfo -o %G"
    done
    qos_before=$(show qos format=name,preempt)
    accounts_before=$(associations format=account,user,parentname,qos,grptres)
    own_qos=$(associations woplimits format=account,user,qos)
    new_accounts=,
    reservations_failed=
    say "Applying the policy to the cluster $cluster."
}

# qos NAME SETTING...
qos() {
    name=$1
    shift
    change add qos name="$name"
    for setting; do
        shift
        if [ "$setting" = Preempt= ]; then
            # After an empty Preempt, Slurm 22.05 sees a loop wherever this QOS is preempted.
            preempted=$(say "$qos_before" | awk -F'|' -v name="$name" '$1 == name "" { print $2 }')
            [ -n "$preempted" ] || continue
            setting=Preempt-=$preempted
        fi
        set -- "$@" "$setting"
    done
    change modify qos where name="$name" set "$@"
}

# account NAME PARENT SHARE LIMITS QOS DEFAULT_QOS makes an account, which has only those QOS.
# One that exists keeps its other QOS and its other limits, and its parent if PARENT is empty.
account() {
    found=$(say "$accounts_before" | awk -F'|' -v name="$1" '$1 == name "" && $2 == ""')
    if [ -z "$found" ]; then
        change add account name="$1" cluster="$cluster" parent="${2:-root}" "Fairshare=$3" \
            ${4:+"GrpTRES=$4"} ${5:+"QOS=$5" "DefaultQOS=$6"}
        new_accounts=$new_accounts${5:+$1,}
        return
    fi
    IFS='|' read -r _ _ parent has_qos has_limits <<END
$found
END
    if [ -n "$2" ] && [ "$parent" != "$2" ]; then
        # Under another parent it would inherit other QOS, so it takes its own along.
        set_account "$1" "QOS=$has_qos"
        set_account "$1" "Parent=$2"
        say "The account $1 has moved from $parent to $2."
    elif [ "$parent" != "${2:-root}" ]; then
        say "The account $1 stays under $parent, though the policy gives it no parent."
    fi
    for limit in $(say "$has_limits" | tr , ' '); do
        case ,$4 in
            *",${limit%=*}="*) ;;
            *) say "The account $1 keeps its limit of $limit, which the policy lacks." ;;
        esac
    done
    set_account "$1" "Fairshare=$3" ${4:+"GrpTRES=$4"}
}

set_account() {
    name=$1
    shift
    change modify account where name="$name" cluster="$cluster" set "$@"
}

# access ACCOUNT SETTING changes an older account's QOS, and those of its users with their own.
access() {
    case $new_accounts in *",$1,"*) return 0 ;; esac
    set_account "$1" "$2"
    case $2 in DefaultQOS=*) return 0 ;; esac
    own=$(say "$own_qos" | awk -F'|' -v name="$1" '
        $1 == name "" && $2 != "" && $3 != "" { print $2 }' | sort -u | paste -sd, -)
    [ -z "$own" ] || change modify user where name="$own" account="$1" cluster="$cluster" set "$2"
}

# users ACCOUNT NAME,NAME... A user who is new to Slurm gets their first account as the default.
# One who is in the account already is left out, or a right to one partition would become all.
users() {
    new=$({ say "$accounts_before"; say "$2" | tr , '\n'; } | awk -F'|' -v name="$1" '
        NF > 1 && $1 == name "" { has[tolower($2)] }
        NF == 1 && !(tolower($0) in has)' | paste -sd, -)
    [ -z "$new" ] || change add user name="$new" account="$1" cluster="$cluster"
}

# group ACCOUNT GROUP adds the group's members, with those who have it as their primary group.
group() {
    entry=$(getent group "$2") || { say "There is no group $2, so $1 lacks its members."; return; }
    members=$(
        say "$entry" | cut -d: -f4 | tr , '\n'
        getent passwd | awk -F: -v gid="$(say "$entry" | cut -d: -f3)" '$4 == gid { print $1 }'
    )
    plain='^[A-Za-z0-9_][A-Za-z0-9_.@-]*$'
    say "$members" | grep -v -e "$plain" -e '^$' | sed 's/^/Slurm may misread, so it lacks: /'
    members=$(say "$members" | grep "$plain" | sort -u | paste -sd, -)
    [ -z "$members" ] || users "$1" "$members"
}

# limit_users WHO SETTING...
limit_users() {
    who=$1
    shift
    [ -n "$(associations "$who" format=user)" ] || say "No user has $who, so none is limited."
    change modify user where "$who" cluster="$cluster" set "$@"
}

# reserve NAME SETTING... Its times are in UTC. Jobs may be in one that exists, so that is kept.
reserve() {
    name=$1
    shift
    if scontrol --oneliner show reservation | cut -d' ' -f1 | grep -Fqx "ReservationName=$name"
    then
        say "The reservation $name exists, and is left as it is. To replace it, first run:" \
            "scontrol delete ReservationName=$name"
    elif ! TZ=UTC0 scontrol create reservation ReservationName="$name" "$@"; then
        reservations_failed="$reservations_failed $name"
    fi
}

# report TIERS ACCOUNTS names those who have lost a right, can avoid the tiers, or have no account.
report() {
    accounts_after=$(associations format=account,user,parentname,qos)
    { rights "$accounts_after"; say --; rights "$accounts_before"; } |
        awk -v tiers=",$1," -v accounts=",$2," '
        $0 == "--" { before = 1 }
        NF != 3 { next }
        !before { now[$0] }
        before && !($0 in now) { print $1 " may no longer use the QOS " $3 " in " $2 "." }
        !before && index(accounts, "," $2 ",") && !index(tiers, "," $3 ",") && !said[$2, $3]++ {
            print "Users of " $2 " may still use the QOS " $3 ", which is not a tier."
        }'
    show user cluster="$cluster" withassoc format=user,account,defaultaccount |
        awk -F'|' -v accounts=",$2," '
            index(accounts, "," $2 ",") && !index(accounts, "," $3 ",") && !said[$1]++ {
                print $1 " keeps the default account " $3 ", and needs --account=" $2 "."
            }'
    active=$(
        squeue --all --noheader --format=%u &&
        sacct --allusers --allocations --noheader --parsable2 --starttime=now-30days --format=user
    ) || say "Not all jobs could be listed, so others too may be locked out."
    { say "$accounts_after" | cut -d'|' -f2; say --; say "$active"; } | awk '
        $0 == "--" { active = 1; next }
        !active { known[$0] }
        active && $0 != "" && !($0 in known) && !said[$0]++ {
            print $0 " has had jobs in the last 30 days, is in no account, and WILL BE LOCKED OUT" \
                " by AccountingStorageEnforce. Run: sacctmgr add user " $0 " account=ACCOUNT"
        }'
}

end() {
    [ -z "$reservations_failed" ] || stop "Slurm refused these reservations:$reservations_failed.
All else is done. If a start has passed, export again. Before Slurm 23.11, a number of GPUs
can only be reserved as whole nodes: export with --gpus-per-node."
}
