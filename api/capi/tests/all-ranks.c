/* An MPI program in which every rank exchanges checked blocks with every other, from 1 byte to past the eager limit. */
#include <stdio.h>
#include <stdlib.h>

/* Intel's runtime has no header. These are fixed by the MPICH ABI, which it follows. */
enum { MPI_COMM_WORLD = 0x44000000, MPI_BYTE = 0x4c00010d };
int MPI_Init(int *argc, char ***argv);
int MPI_Comm_rank(int comm, int *rank);
int MPI_Comm_size(int comm, int *size);
int MPI_Alltoall(const void *out, int out_count, int out_type, void *in, int in_count, int in_type, int comm);
int MPI_Finalize(void);

enum { LARGEST = 1 << 20 };

static unsigned char byte_of(int from, int to, int len, int at) { return from * 61 + to * 17 + len % 251 + at % 241; }

/* A failed MPI call ends the job by itself. */
int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int len = 1; len <= LARGEST; len *= 4) {
    /* New memory each time makes the library register and free it. */
    unsigned char *out = calloc(ranks, len), *in = calloc(ranks, len);
    if (!out || !in) return 2;
    for (int at = 0; at < ranks * len; at++) out[at] = byte_of(rank, at / len, len, at % len);
    MPI_Alltoall(out, len, MPI_BYTE, in, len, MPI_BYTE, MPI_COMM_WORLD);
    for (int at = 0; at < ranks * len; at++) {
      if (in[at] == byte_of(at / len, rank, len, at % len)) continue;
      printf("rank %d: byte %d of the %d from rank %d is wrong\n", rank, at % len, len, at / len);
      return 1;
    }
    free(out);
    free(in);
  }
  printf("Integrity check passed on rank %d\n", rank);
  return MPI_Finalize();
}
