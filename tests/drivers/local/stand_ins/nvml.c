/* A stand-in for libnvidia-ml, for machines with no GPU. The real bindings load and call it.
 *
 * cards.h says how its cards are described. STAND_IN_DRIVER is the driver's version, and
 * STAND_IN_NVML_INIT is a code with which NVML fails to start.
 */
#include <dirent.h>
#include <signal.h>

#include "cards.h"

enum {
    SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, RESET_REQUIRED = 16, IN_USE = 19,
    INSUFFICIENT_RESOURCES = 23, ARGUMENT_VERSION_MISMATCH = 25, UNKNOWN = 999
};

struct process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };
struct pci { char legacy_id[16]; unsigned domain, bus, device; };
struct memory { unsigned long long total, free, used; };
struct rates { unsigned gpu, memory; };
struct use { unsigned count, utilisation; struct process processes[16]; };

static struct card slices[16][7];

/* Return the use of a card by processes of this kind, or of any kind. */
static struct use use_of(struct card *card, const char *kind) {
    struct use use = {0};
    if (card->pid && (!kind || !strcmp(kind, option(card, "kind", "compute")))) {
        long long mib = number(card, "mib", "10240");
        use.processes[use.count++] = (struct process){card->pid, mib < 0 ? -1 : mib << 20};
        use.utilisation = is(card, "idle") ? 0 : 93;
    }
    if (!getenv("STAND_IN_USE") || (kind && strcmp(kind, "compute"))) return use;
    DIR *folder = opendir(getenv("STAND_IN_USE"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        char path[4096], own[64], uuid[64];
        unsigned long long mib;
        unsigned pid = atoi(entry->d_name), utilisation;
        snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_USE"), entry->d_name);
        FILE *file = pid && !kill(pid, 0) ? fopen(path, "r") : NULL;
        if (!file) continue;
        uuid_of(card, own, sizeof own);
        if (fscanf(file, "%63s %llu %u", uuid, &mib, &utilisation) == 3 && !strcmp(uuid, own)) {
            pid += number(card, "pid_offset", "0");
            use.processes[use.count++] = (struct process){pid, mib << 20};
            if (utilisation) use.utilisation = utilisation;
        }
        fclose(file);
    }
    closedir(folder);
    return use;
}

static int list(struct card *card, const char *kind, unsigned *count, struct process *to) {
    struct use use = use_of(card, kind);
    *count = use.count;
    if (use.count && !to) return INSUFFICIENT_SIZE;
    if (use.count) memcpy(to, use.processes, use.count * sizeof *to);
    return SUCCESS;
}

#include "mig.c"

int nvmlInitWithFlags(unsigned flags) { return atoi(getenv("STAND_IN_NVML_INIT") ?: "0"); }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", getenv("STAND_IN_DRIVER") ?: "580.95.05");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = read_cards();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) {
    *card = &cards[index];
    MAY_FAIL(*card);
    while (is(*card, "hang")) pause();
    if (is(*card, "crash")) _exit(139);
    hold(*card);
    return is(*card, "lost") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, struct card **card) {
    for (unsigned index = 0, count = read_cards(); index < count; index++) {
        char uuid[64];
        uuid_of(&cards[index], uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) return nvmlDeviceGetHandleByIndex_v2(index, card);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci *pci) {
    MAY_FAIL(card);
    pci->bus = card->bus;
    return SUCCESS;
}

int nvmlDeviceGetUUID(struct card *card, char *text, unsigned size) {
    MAY_FAIL(card);
    if (card->slice && card->slice == number(card, "forbidden_slice", "0")) return 4;
    uuid_of(card, text, size);
    return SUCCESS;
}

int nvmlDeviceGetName(struct card *card, char *text, unsigned size) {
    MAY_FAIL(card);
    int takes_mig = card->slice || is(card, "mig");
    char *usual = takes_mig ? "Stand-in H100" : card->bus < 100 ? "Stand-in A" : "Stand-in B";
    int length = snprintf(text, size, "%s", option(card, "name", usual));
    if (card->slice) {
        text[length++] = ' ';
        name_profile(card, card->profile, card->part, text + length);
    }
    for (char *gap; (gap = strchr(text, '_'));) *gap = ' ';
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory) {
    MAY_FAIL(card);
    struct use use = use_of(card, NULL);
    memory->total = card->slice ? profiles[card->profile].mib << 20 : 80ULL << 30;
    for (unsigned n = 0; n < use.count; n++)
        memory->used += use.processes[n].memory == -1 ? 10ULL << 30 : use.processes[n].memory;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(struct card *card, struct rates *rates) {
    MAY_FAIL(card);
    if (card->slice || layout_of(card).mode) return NOT_SUPPORTED;
    rates->gpu = use_of(card, NULL).utilisation;
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(struct card *card, unsigned *mode) {
    MAY_FAIL(card);
    *mode = number(card, "mode", "0");
    return SUCCESS;
}

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    MAY_FAIL(card);
    *current = layout_of(card).mode;
    *pending = layout_of(card).pending;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(struct card *card, unsigned *count) {
    MAY_FAIL(card);
    *count = 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct card *card, unsigned index, struct card **slice) {
    MAY_FAIL(card);
    *slice = &slices[card - cards][index];
    return find_slice(card, index, *slice) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(struct card *slice, unsigned *id) {
    *id = slice->slice % 100;
    return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(struct card *slice, unsigned *id) {
    *id = slice->slice / 100;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(struct card *card, unsigned link, unsigned *active) {
    MAY_FAIL(card);
    *active = link < number(card, "links", "2");
    return card->bus / 4 == 4 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct card *card, unsigned link, struct pci *pci) {
    pci->bus = card->bus ^ 2;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(struct card *one, struct card *other, unsigned *level) {
    MAY_FAIL(one);
    *level = one->bus / 4 == other->bus / 4 ? 40 : 50;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *to) {
    MAY_FAIL(card);
    return list(card, "compute", count, to);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(struct card *card, unsigned *count, struct process *to) {
    MAY_FAIL(card);
    return list(card, "graphics", count, to);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(struct card *card, unsigned *count, struct process *to) {
    MAY_FAIL(card);
    return list(card, "mps", count, to);
}
