/* What the C harnesses share. Each is run as `harness SEED ROUNDS`. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t random_state;

/* A linear congruential generator, so that a seed means the same with every libc. */
static size_t below(size_t bound) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(random_state >> 33) % bound;
}

/* Buffers are exactly as long as promised, so that ASan sees a slip of one byte. */
static char *exactly(size_t size) {
    char *buffer = malloc(size);
    assert(buffer);
    return buffer;
}

static void one_round(void);

int main(int count, char **arguments) {
    assert(count == 3);
    random_state = strtoull(arguments[1], NULL, 10);
    int done = 0;
    for (; done < atoi(arguments[2]); done++) one_round();
    printf("%d rounds\n", done);
    return 0;
}
