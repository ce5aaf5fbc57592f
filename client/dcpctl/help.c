#include "client/dcpctl/help.h"

#include "common/base/util.h"

#define TO_A_DAEMON                                    \
    "  --job NAME           where there are several\n" \
    "  --address unix:PATH  the daemon (default: DCPD_ADDRESS, or else all of this user's)\n"
#define A_CHECKPOINT \
    "DIR is a checkpoint of dcpd's or of PyTorch's, or a safetensors file or folder.\n"

static const struct {
    const char *name, *usage, *summary, *details, *example;
} topics[] = {
    {"status", "[--job NAME]", "shows each daemon's memory, rates, jobs and roots", TO_A_DAEMON,
     "dcpctl status --json | jq '.jobs[].steps.durable'"},
    {"save", "[--wait] [--stop] [--job NAME]", "makes a running job save",
     "  --wait               until that is durable\n"
     "  --stop               and tell the job to stop there\n" TO_A_DAEMON,
     "dcpctl save --wait --stop"},
    {"flush", "[--job NAME]", "waits until a job's saves and newest snapshot are durable",
     TO_A_DAEMON, "dcpctl flush --job llama"},
    {"doctor", "[--peer HOST[:PORT]]... [--size SIZE] [DIR]",
     "checks this node, and gives the cure for each fault",
     "It saves and loads through the daemon that a trainer would use, in a folder that it makes\n"
     "in DIR (default: the current one) and removes, and on the first GPU. Warnings leave the\n"
     "exit code at 0.\n"
     "\n"
     "  --peer HOST[:PORT]   another node's --peer-listen address; may be repeated\n"
     "  --size SIZE          of the save that is timed (default 256M)\n"
     "  --address unix:PATH  the daemon\n",
     "dcpctl doctor --peer node2:7420 /checkpoints"},
    {"run", "[--address unix:PATH] -- COMMAND...",
     "runs a launcher with a daemon that flushes before it exits",
     "For a container or a Slurm step, whose end would kill an embedded daemon. Signals are\n"
     "passed on to COMMAND, and a daemon that dies is started again. The daemon takes its\n"
     "settings from DCPD_MEMORY, DCPD_CONFIG and so on. The exit code is that of COMMAND, 128 "
     "plus\n"
     "the signal that killed it, or 127 if it cannot be run; in the place of 0 it is 1 if a step\n"
     "could not be written.\n"
     "\n"
     "  --address unix:PATH  where the daemon is to listen (default: a new socket)\n",
     "dcpctl run -- torchrun --nproc-per-node 8 train.py"},
    {"list", "ROOT", "lists a run's steps, with their sizes, times and pins",
     "It needs no daemon, and reads only manifests.\n", "dcpctl list checkpoints"},
    {"copy", "SOURCE TARGET", "copies a checkpoint or a root, and checks every byte",
     "It needs no daemon. Either side may be a folder or s3://BUCKET/PREFIX. Steps that are there\n"
     "already are passed over, so it can be run again. Only dcpd's own files are copied. The exit\n"
     "code is 1 if a step was left out.\n",
     "dcpctl copy checkpoints s3://bucket/run"},
    {"inspect", "DIR", "lists a checkpoint's tensors, values and files",
     "It needs no daemon.\n" A_CHECKPOINT, "dcpctl inspect checkpoints/step-1000"},
    {"verify", "DIR", "reads a checkpoint and checks every byte", "It needs no daemon.\n",
     "dcpctl verify checkpoints/step-1000"},
    {"export", "[OPTION]... DIR OUT", "writes a checkpoint's tensors as a Hugging Face folder",
     "It needs no daemon.\n" A_CHECKPOINT "\n"
     "  --key NAME            only this sub-tree, such as model\n"
     "  --dtype DTYPE         cast floating-point tensors, such as to bf16\n"
     "  --max-file-size SIZE  default 5GB\n"
     "  --mapping FILE        the files of tensors, from JSON: an index, or {name: number}\n"
     "  --rename OLD=NEW      a name, or the levels that names start with; may be repeated\n"
     "  --copy-from DIR       copy config and tokenizer files from there\n"
     "  --assume-complete     no shard of PyTorch's HuggingFaceStorageWriter is missing\n",
     "dcpctl export --key model --dtype bf16 checkpoints/step-1000 out"},
};

void help_print(const char *command, FILE *out) {
    for (size_t i = 0; i < COUNT_OF(topics); i++)
        if (!command || strcmp(command, topics[i].name) == 0)
            fprintf(out, "%s dcpctl %s %s\n", command || i == 0 ? "Usage:" : "      ",
                    topics[i].name, topics[i].usage);
    fputc('\n', out);
    for (size_t i = 0; i < COUNT_OF(topics); i++) {
        if (!command)
            fprintf(out, "  %-8s %s\n", topics[i].name, topics[i].summary);
        else if (strcmp(command, topics[i].name) == 0)
            fprintf(out, "It %s.\n\n%s\nExample: %s\n", topics[i].summary, topics[i].details,
                    topics[i].example);
    }
    if (!command)
        fputs("\nExample: dcpctl verify checkpoints/step-1000\n"
              "`dcpctl COMMAND --help` has each one's options and an example; also --version.\n",
              out);
    if (!command || strcmp(command, "run") != 0)
        fputs("With --json, the output is for scripts.\n"
              "Exit codes: 0 done, 1 failed or found a fault, 2 wrong usage.\n",
              out);
}
