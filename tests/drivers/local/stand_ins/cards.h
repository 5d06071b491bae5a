/* The cards that the stand-ins for NVIDIA's libraries pretend to have.
 *
 * Each line of the file that STAND_IN_CARDS names is a card: "BUS STATE PID OPTION=VALUE...".
 * STATE is ok, idle, mig, lost, hang or crash. PID is a process that uses the card, or 0.
 * A `mig` card begins with the slices of `layout_of`, and its process is on the first. On buses 16
 * to 19, NVLink joins the even cards and the odd ones. Each four buses are one NUMA node.
 *
 *   id=HEX       the first eight digits of a UUID of the real form; without it, that is GPU-BUS
 *   name=TEXT    the model, with _ for a space
 *   mib=N        what the process holds (10240), or -1 if NVML will not say
 *   kind=K       the process is listed as compute (the default), graphics or mps, or is hidden
 *   mode=N       the compute mode: 2 is prohibited, and 3 is exclusive
 *   links=N      the number of live NVLinks (2)
 *   pid_offset=N       NVML adds this to the ids of CUDA's processes, as in another PID namespace
 *   forbidden_slice=N  NVML may not read this slice, counted from 1
 *   bad_bytes=N        so many bytes of its memory do not keep what is written to them
 *   gb=N         its MIG profiles are named for a card of so many GB (80)
 *   FUNCTION=N   that function, of NVML or CUDA, fails with this code
 *
 * mig.c has the options for partitioning. Once a card has been partitioned, its layout is in a file
 * beside that of the cards, which ends in .layout-BUS. Its first line is "MODE PENDING". Each other
 * is a GPU instance: "ID PROFILE START PARTS". PARTS has a digit for the size of each compute
 * instance, and 0 where there is none.
 *
 * A process that takes memory from the stand-in for CUDA leaves a file, named for its id, in the
 * folder STAND_IN_USE: "UUID MIB UTILISATION". The stand-in for NVML lists it while it lives.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct card { unsigned bus; char state[16]; unsigned pid; int slice, profile, part; char line[256]; };
struct instance { unsigned id, profile, start; char parts[8]; };
struct layout { unsigned mode, pending, count; struct instance instances[8]; };

static struct card cards[16];

/* An H100's profiles, at their NVML_GPU_INSTANCE_PROFILE_ numbers. Their ids are other numbers. */
static const struct profile { unsigned id, compute, width, most; unsigned long long mib; char *starts, *suffix; }
profiles[18] = {
    [0] = {19, 1, 1, 7, 9728, "0123456", ""}, [1] = {14, 2, 2, 3, 19968, "024", ""},
    [2] = {9, 3, 4, 2, 40192, "04", ""},      [3] = {5, 4, 4, 1, 40192, "0", ""},
    [4] = {0, 7, 8, 1, 80640, "0", ""},       [7] = {20, 1, 1, 1, 9728, "0123456", "+me"},
    [9] = {15, 1, 2, 4, 19968, "0246", ""}};

static unsigned read_cards(void) {
    FILE *file = fopen(getenv("STAND_IN_CARDS"), "r");
    struct card *card = cards;
    while (fgets(card->line, sizeof card->line, file))
        if (sscanf(card->line, "%u %15s %u", &card->bus, card->state, &card->pid) == 3) card++;
    fclose(file);
    return card - cards;
}

static int is(struct card *card, const char *state) { return !strcmp(card->state, state); }

/* Return an option's value, which lasts until the next call. */
static const char *option(struct card *card, const char *name, const char *otherwise) {
    static char value[128];
    snprintf(value, sizeof value, " %s=", name);
    char *found = strstr(card->line, value);
    return found && sscanf(found + strlen(value), "%127s", value) == 1 ? value : otherwise;
}

static int number(struct card *card, const char *name, const char *otherwise) {
    return atoi(option(card, name, otherwise));
}

#define MAY_FAIL(card) if (number(card, __func__, "0")) return number(card, __func__, "0")

static void uuid_of(struct card *card, char *text, unsigned size) {
    const char *kind = card->slice ? "MIG" : "GPU", *id = option(card, "id", NULL);
    if (id) snprintf(text, size, "%s-%.8s-0000-0000-0000-%012d", kind, id, card->slice);
    else if (card->slice) snprintf(text, size, "MIG-%u-%d", card->bus, card->slice);
    else snprintf(text, size, "GPU-%u", card->bus);
}

static const char *file_of(struct card *card, const char *kind) {
    static char path[4096];
    snprintf(path, sizeof path, "%s.%s-%u", getenv("STAND_IN_CARDS"), kind, card->bus);
    return path;
}

static struct layout layout_of(struct card *card) {
    struct layout layout = {0};
    struct layout usual = {1, 1, 3, {{1, 2, 4, "3000000"}, {2, 0, 2, "1000000"}, {3, 1, 0, "2000000"}}};
    FILE *file = fopen(file_of(card, "layout"), "r");
    if (!file) return is(card, "mig") ? usual : layout;
    fscanf(file, "%u %u", &layout.mode, &layout.pending);
    for (struct instance *each = layout.instances;
         fscanf(file, "%u %u %u %7s", &each->id, &each->profile, &each->start, each->parts) == 4; each++)
        layout.count++;
    fclose(file);
    return layout;
}

/* Find a card's MIG device by its index. There is one for each compute instance. */
static int find_slice(struct card *card, unsigned index, struct card *slice) {
    struct layout layout = layout_of(card);
    for (struct instance *each = layout.instances; each < layout.instances + layout.count; each++)
        for (int part = 0; each->parts[part]; part++) {
            if (each->parts[part] == '0' || index--) continue;
            *slice = *card;
            strcpy(slice->state, "ok");
            slice->slice = each->id + 100 * part;
            slice->pid = slice->slice == 1 ? card->pid : 0;
            slice->profile = each->profile;
            slice->part = each->parts[part] - '0';
            return 1;
        }
    return 0;
}
