/* Any bytes, valid JSON or not, must stay inside their buffers. */
#include "harness.h"
#include "scan.h"

static const char SPECIAL[] = "\"\\[]{}\n\r\t\0\xC2\x85\xE2\x80\xA8\xA9\xFF";

static void check_escape(const char *text, size_t size) {
    size_t escaped_size = scan_escaped_size(text, size), written = 0;
    char *escaped = exactly(escaped_size);
    scan_escape(text, size, escaped);
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '"' || text[at] == '\\') assert(escaped[written++] == '\\');
        assert(escaped[written++] == ((unsigned char)text[at] < ' ' ? ' ' : text[at]));
    }
    assert(written == escaped_size);
    free(escaped);
}

static void check_one_line(const char *text, size_t size) {
    size_t line_size = scan_one_line(text, size, NULL);
    char *line = exactly(line_size);
    assert(scan_one_line(text, size, line) == line_size);
    assert(!memchr(line, '\n', line_size) && !memchr(line, '\r', line_size));
    if (!scan_may_break_line(text, size)) assert(line_size == size && !memcmp(line, text, size));
    free(line);
}

static void one_round(void) {
    size_t size = below(50) ? below(70) : below(10000), rarity = 1 + below(2) * below(40);
    char *text = exactly(size);
    for (size_t at = 0; at < size; at++) {
        text[at] = below(rarity) ? 'a' : SPECIAL[below(sizeof SPECIAL - 1)];
    }
    size_t limit = below(8);
    assert(scan_exceeds_depth(text, size, limit) >= scan_exceeds_depth(text, size, limit + 1));
    check_escape(text, size);
    check_one_line(text, size);
    free(text);
}
