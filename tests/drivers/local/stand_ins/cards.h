/* The cards that the stand-ins for NVIDIA's libraries pretend to have.
 *
 * Each line of the file that STAND_IN_CARDS names is a card: "BUS STATE PID OPTION=VALUE...".
 * STATE is ok, idle, mig, lost, hang or crash. PID is a process that uses the card, or 0.
 * A card with MIG on has the slices below, and its process is on the first. On buses 16 to 19,
 * NVLink joins the even cards and the odd ones. Each four buses are one NUMA node.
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
 *   FUNCTION=N   that function, of NVML or CUDA, fails with this code
 *
 * A process that takes memory from the stand-in for CUDA leaves a file, named for its id, in the
 * folder STAND_IN_USE: "UUID MIB UTILISATION". The stand-in for NVML lists it while it lives.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct card { unsigned bus; char state[16]; unsigned pid; int slice; char line[256]; };

static struct card cards[16];
static const struct { char *name; unsigned long long mib; } profiles[] = {
    {"3g.40gb", 40192}, {"1g.10gb", 9728}, {"2g.20gb", 19968}};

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

static struct card slice_of(struct card *card, unsigned index) {
    struct card slice = *card;
    strcpy(slice.state, "ok");
    slice.pid = index ? 0 : card->pid;
    slice.slice = index + 1;
    return slice;
}
