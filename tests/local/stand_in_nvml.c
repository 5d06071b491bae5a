/* A stand-in for libnvidia-ml, for machines with no GPU. The real bindings load and call it.
 *
 * Each line of the file that STAND_IN_CARDS names is a card: "BUS STATE PID", where STATE is
 * ok, mig, lost, hang or crash, and PID is a process that uses the card, or 0.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

struct card { unsigned bus; char state[16]; unsigned pid; };
struct pci { char legacy_id[16]; unsigned domain, bus, device; };
struct memory { unsigned long long total, free, used; };
struct rates { unsigned gpu, memory; };

static struct card cards[16];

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
    snprintf(text, size, "GPU-%u", card->bus);
    return SUCCESS;
}

int nvmlDeviceGetName(struct card *card, char *text, unsigned size) {
    snprintf(text, size, "Stand-in %s", card->bus < 100 ? "A" : "B");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory) {
    memory->total = 80ULL << 30;
    memory->used = card->pid ? 10ULL << 30 : 0;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(struct card *card, struct rates *rates) {
    rates->gpu = card->pid ? 93 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    *current = *pending = is(card, "mig");
    return SUCCESS;
}

/* A process's id is the first field of its record. */
int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, unsigned *first) {
    *count = card->pid != 0;
    if (!*count) return SUCCESS;
    if (!first) return INSUFFICIENT_SIZE;
    *first = card->pid;
    return SUCCESS;
}
