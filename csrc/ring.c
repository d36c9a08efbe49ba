#include "ring.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_CAPACITY 512

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* For an offset from the oldest to the end. It spares each copy a division. */
static size_t index_of(const ring *self, uint64_t offset) {
    size_t index = self->oldest_index + (size_t)(offset - self->oldest);
    return index < self->capacity ? index : index - self->capacity;
}

static void copy_in(ring *self, uint64_t offset, const void *source, size_t size) {
    size_t start = index_of(self, offset);
    size_t first = smaller(size, self->capacity - start);
    memcpy(self->buffer + start, source, first);
    if (first < size) memcpy(self->buffer, (const char *)source + first, size - first);
}

static void copy_out(const ring *self, uint64_t offset, void *out, size_t size) {
    size_t start = index_of(self, offset);
    size_t first = smaller(size, self->capacity - start);
    memcpy(out, self->buffer + start, first);
    if (first < size) memcpy((char *)out + first, self->buffer, size - first);
}

static size_t used(const ring *self) { return (size_t)(self->end.offset - self->oldest); }

static size_t stored_size(const ring_event *event) {
    return sizeof *event + event->head_size + event->tail_size;
}

static bool grow(ring *self, size_t wanted) {
    size_t capacity = smaller(wanted < FIRST_CAPACITY ? FIRST_CAPACITY : wanted * 2, self->limit);
    char *buffer = malloc(capacity);
    if (!buffer) return false;
    if (used(self)) copy_out(self, self->oldest, buffer, used(self));
    free(self->buffer);
    self->buffer = buffer;
    self->capacity = capacity;
    self->oldest_index = 0;
    return true;
}

ring_status ring_append(ring *self, uint64_t stamp, const char *head, size_t head_size,
                        const char *tail, size_t tail_size) {
    if (head_size > INT32_MAX || tail_size > INT32_MAX) return RING_TOO_LARGE;
    ring_event event = {stamp, (uint32_t)head_size, (uint32_t)tail_size};
    size_t size = stored_size(&event);
    if (size > self->limit) return RING_TOO_LARGE;

    size_t wanted = used(self) + size;
    if (wanted > self->capacity && self->capacity < self->limit && !grow(self, wanted)) {
        return RING_NO_MEMORY;
    }
    while (used(self) + size > self->capacity) {
        ring_event dropped;
        copy_out(self, self->oldest, &dropped, sizeof dropped);
        self->oldest_index = index_of(self, self->oldest + stored_size(&dropped));
        self->oldest += stored_size(&dropped);
    }
    copy_in(self, self->end.offset, &event, sizeof event);
    copy_in(self, self->end.offset + sizeof event, head, head_size);
    copy_in(self, self->end.offset + sizeof event + head_size, tail, tail_size);
    self->end.offset += size;
    self->end.events++;
    return RING_OK;
}

void ring_clear(ring *self) {
    free(self->buffer);
    self->buffer = NULL;
    self->capacity = self->oldest_index = 0;
    self->oldest = self->end.offset;
}

bool ring_is_behind(const ring *self, const ring_cursor *cursor) {
    return cursor->offset < self->oldest;
}

bool ring_peek(const ring *self, const ring_cursor *cursor, ring_event *event) {
    if (ring_is_behind(self, cursor) || cursor->offset == self->end.offset) return false;
    copy_out(self, cursor->offset, event, sizeof *event);
    return true;
}

void ring_copy_head(const ring *self, const ring_cursor *cursor, const ring_event *event,
                    char *out) {
    copy_out(self, cursor->offset + sizeof *event, out, event->head_size);
}

void ring_take_tail(const ring *self, ring_cursor *cursor, const ring_event *event, char *out) {
    copy_out(self, cursor->offset + sizeof *event + event->head_size, out, event->tail_size);
    cursor->offset += stored_size(event);
    cursor->events++;
}
