/* A byte-bounded ring of events, read through cursors.
 *
 * The writer never waits: a full ring drops its oldest events, and a cursor that pointed at one
 * is "behind". The ring knows nothing of its cursors. Callers do their own locking.
 */
#ifndef MERGANSER_RING_H
#define MERGANSER_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both counts run from the ring's birth, so neither ever wraps. */
typedef struct {
    uint64_t offset;
    uint64_t events;
} ring_cursor;

/* An event is a head and a tail; each reader puts its own bytes between them. */
typedef struct {
    uint64_t stamp;
    uint32_t head_size;
    uint32_t tail_size;
} ring_event;

/* Zero it and set `limit`. The buffer grows on demand up to that many bytes. */
typedef struct {
    char *buffer;
    size_t capacity;
    size_t limit;
    uint64_t oldest;
    size_t oldest_index;
    ring_cursor end;
} ring;

typedef enum { RING_OK, RING_TOO_LARGE, RING_NO_MEMORY } ring_status;

ring_status ring_append(ring *self, uint64_t stamp, const char *head, size_t head_size,
                        const char *tail, size_t tail_size);

/* Drops every event and frees the buffer. The ring stays usable. */
void ring_clear(ring *self);

bool ring_is_behind(const ring *self, const ring_cursor *cursor);

/* Describes the cursor's next event. False if it is at the end, or behind. */
bool ring_peek(const ring *self, const ring_cursor *cursor, ring_event *event);

/* Copies out the event that ring_peek just described, and moves the cursor past it. */
void ring_copy_head(const ring *self, const ring_cursor *cursor, const ring_event *event,
                    char *out);
void ring_take_tail(const ring *self, ring_cursor *cursor, const ring_event *event, char *out);

#endif
