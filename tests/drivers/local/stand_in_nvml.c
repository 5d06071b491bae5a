/* A stand-in for libnvidia-ml, for machines with no GPU. The real bindings load and call it.
 *
 * Each line of the file that STAND_IN_CARDS names is a card: "BUS STATE PID", where STATE is
 * ok, idle, mig, lost, hang or crash, and PID is a process that uses 10 GiB of the card, or 0.
 * A card with MIG on has the slices below, and its process is on the first. On buses 16 to 19,
 * NVLink joins the even cards and the odd ones. Each four buses are one NUMA node.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

struct card { unsigned bus; char state[16]; unsigned pid; int slice; };
struct process { unsigned pid; unsigned long long memory; };
struct pci { char legacy_id[16]; unsigned domain, bus, device; };
struct memory { unsigned long long total, free, used; };
struct rates { unsigned gpu, memory; };

static struct card cards[16], slices[16][3];
static const struct { char *name; unsigned long long mib; } profiles[] = {
    {"3g.40gb", 40192}, {"1g.10gb", 9728}, {"2g.20gb", 19968}};

static int is(struct card *card, const char *state) { return !strcmp(card->state, state); }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    FILE *file = fopen(getenv("STAND_IN_CARDS"), "r");
    struct card *card = cards;
    while (fscanf(file, "%u %15s %u", &card->bus, card->state, &card->pid) == 3) card++;
    fclose(file);
    *count = card - cards;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) {
    *card = &cards[index];
    while (is(*card, "hang")) pause();
    if (is(*card, "crash")) _exit(139);
    return is(*card, "lost") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci *pci) {
    pci->bus = card->bus;
    return SUCCESS;
}

int nvmlDeviceGetUUID(struct card *card, char *text, unsigned size) {
    if (card->slice) snprintf(text, size, "MIG-%u-%d", card->bus, card->slice);
    else snprintf(text, size, "GPU-%u", card->bus);
    return SUCCESS;
}

int nvmlDeviceGetName(struct card *card, char *text, unsigned size) {
    if (card->slice) snprintf(text, size, "Stand-in H100 MIG %s", profiles[card->slice - 1].name);
    else snprintf(text, size, "Stand-in %s", is(card, "mig") ? "H100" : card->bus < 100 ? "A" : "B");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory) {
    memory->total = card->slice ? profiles[card->slice - 1].mib << 20 : 80ULL << 30;
    memory->used = card->pid ? 10ULL << 30 : 0;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(struct card *card, struct rates *rates) {
    if (is(card, "mig") || card->slice) return NOT_SUPPORTED;
    rates->gpu = card->pid && !is(card, "idle") ? 93 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    *current = *pending = is(card, "mig");
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(struct card *card, unsigned *count) {
    *count = 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct card *card, unsigned index, struct card **slice) {
    if (index >= 3) return NOT_FOUND;
    *slice = &slices[card - cards][index];
    **slice = (struct card){card->bus, "ok", index ? 0 : card->pid, index + 1};
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(struct card *card, unsigned link, unsigned *active) {
    *active = link < 2;
    return card->bus / 4 == 4 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct card *card, unsigned link, struct pci *pci) {
    pci->bus = card->bus ^ 2;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(struct card *one, struct card *other, unsigned *level) {
    *level = one->bus / 4 == other->bus / 4 ? 40 : 50;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *to) {
    *count = card->pid != 0;
    if (!*count) return SUCCESS;
    if (!to) return INSUFFICIENT_SIZE;
    *to = (struct process){card->pid, 10ULL << 30};
    return SUCCESS;
}
