package cli

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// isInert reports whether a terminal only draws r. The joiners are part of
// how some scripts and emoji are spelled.
func isInert(r rune) bool { return unicode.IsGraphic(r) || r == '\u200c' || r == '\u200d' }

// escape spells what a terminal would act on or hide, line breaks included,
// as Go does.
func escape(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if isInert(r) && (r != utf8.RuneError || size > 1) {
			b.WriteString(text[:size])
		} else {
			b.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return b.String()
}

// escapeLines is escape for a body: it keeps line breaks and tabs, and begins
// each line with indent, so that none can pass for the command's own.
func escapeLines(text, indent string) string {
	var b strings.Builder
	for line := range strings.Lines(text) {
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		for i, cell := range cells {
			cells[i] = escape(cell)
		}
		b.WriteString(indent + strings.Join(cells, "\t") + "\n")
	}
	return b.String()
}

// escapeJSON escapes those characters that a terminal acts on and that a JSON
// encoder, which takes care of all below the space, leaves in its strings.
func escapeJSON(encoded []byte) []byte {
	escaped := make([]byte, 0, len(encoded))
	for _, r := range string(encoded) {
		if r <= '~' || isInert(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return escaped
}

// word is text as it is, or quoted if it could be misread among other words.
func word(text string) string {
	if text == "" || strings.ContainsAny(text, ` "=`) || escape(text) != text {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// plural counts things whose plural ends in "s".
func plural[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
