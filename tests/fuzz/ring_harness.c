/* Random appends, reads and clears. An event's bytes follow from its number, so any read can be
 * checked. */
#include "harness.h"
#include "ring.h"

enum { STEPS = 200, READERS = 3 };

static char byte_of(uint64_t number, size_t at) { return (char)(number * 31 + at * 7); }

static void append(ring *events, size_t longest) {
    size_t head_size = below(longest), tail_size = below(longest);
    char *head = exactly(head_size), *tail = exactly(tail_size);
    uint64_t number = events->end.events;
    for (size_t at = 0; at < head_size; at++) head[at] = byte_of(number, at);
    for (size_t at = 0; at < tail_size; at++) tail[at] = byte_of(number, head_size + at);
    bool fits = sizeof(ring_event) + head_size + tail_size <= events->limit;
    ring_status status = ring_append(events, number, head, head_size, tail, tail_size);
    assert(status == (fits ? RING_OK : RING_TOO_LARGE));
    assert(events->end.events == number + fits);
    assert(events->capacity <= events->limit);
    free(head);
    free(tail);
}

static void catch_up(const ring *events, ring_cursor *cursor) {
    ring_event event;
    while (ring_peek(events, cursor, &event)) {
        uint64_t number = cursor->events;
        assert(event.stamp == number);
        char *head = exactly(event.head_size), *tail = exactly(event.tail_size);
        ring_copy_head(events, cursor, &event, head);
        ring_take_tail(events, cursor, &event, tail);
        for (size_t at = 0; at < event.head_size; at++) assert(head[at] == byte_of(number, at));
        for (size_t at = 0; at < event.tail_size; at++) {
            assert(tail[at] == byte_of(number, event.head_size + at));
        }
        free(head);
        free(tail);
    }
    assert(ring_is_behind(events, cursor) != (cursor->events == events->end.events));
    *cursor = events->end;
}

static void one_round(void) {
    ring events = {.limit = below(2) ? below(100) : below(8000)};
    /* A long-lived ring's offsets pass 32 bits. */
    events.oldest = events.end.offset = below(2) ? 0 : UINT32_MAX - below(1000);
    ring_cursor cursors[READERS] = {events.end, events.end, events.end};
    size_t longest = 1 + below(events.limit / (1 + below(16)) + 1);
    for (int step = 0; step < STEPS; step++) {
        size_t choice = below(100);
        if (choice < 60) append(&events, longest);
        else if (choice < 98) catch_up(&events, &cursors[below(READERS)]);
        else ring_clear(&events);
    }
    ring_clear(&events);
}
