package sio

import (
	"bytes"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// The names that have a meaning of their own in a subscription.
const (
	AnyProducer = "TYO-MQ-ALL"
	AllEvents   = "TM-ALL"
	Anonymous   = "ANONYMOUS"
)

// Key is a subscription's key. Its messages arrive as the event "CONSUME-"+key.
func Key(producer, event string) string { return Lower(producer + "-" + event) }

// Lower is JavaScript's toLowerCase, which differs from Go's on two letters.
func Lower(s string) string {
	if !strings.ContainsAny(s, "İΣ") {
		return strings.ToLower(s)
	}
	var b strings.Builder
	for i, r := range s {
		switch {
		case r == 'İ':
			b.WriteString("i\u0307")
		case r == 'Σ' && endsWord(s[:i], s[i+len("Σ"):]):
			b.WriteRune('ς')
		default:
			b.WriteRune(unicode.ToLower(r))
		}
	}
	return b.String()
}

// endsWord is Unicode's Final_Sigma condition.
func endsWord(before, after string) bool {
	ignorable := func(r rune) bool {
		return unicode.In(r, unicode.Mn, unicode.Me, unicode.Cf, unicode.Lm, unicode.Sk) ||
			strings.ContainsRune("'.:\u00b7\u0387\u055f\u05f4\u2018\u2019\u2024\u2027\ufe13\ufe52\ufe55\uff07\uff0e\uff1a", r)
	}
	cased := func(r rune, _ int) bool {
		return unicode.In(r, unicode.Ll, unicode.Lu, unicode.Lt, unicode.Other_Lowercase, unicode.Other_Uppercase)
	}
	return cased(utf8.DecodeLastRuneInString(strings.TrimRightFunc(before, ignorable))) &&
		!cased(utf8.DecodeRuneInString(strings.TrimLeftFunc(after, ignorable)))
}

var (
	needsEscape = func() (table [256]bool) {
		for c := range table {
			table[c] = c < ' ' || c == '"' || c == '\\'
		}
		return table
	}()
	// unescaped and escaped map the letter after a backslash to its byte, and back.
	unescaped = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}
	escaped   = [256]byte{'"': '"', '\\': '\\', '\b': 'b', '\f': 'f', '\n': 'n', '\r': 'r', '\t': 't'}
)

// AppendString appends s as JSON.stringify writes it. Bytes that are not UTF-8
// become U+FFFD.
func AppendString(dst []byte, s string) []byte {
	const hex = "0123456789abcdef"
	if !utf8.ValidString(s) {
		s = strings.ToValidUTF8(s, "\ufffd")
	}
	dst = append(dst, '"')
	start := 0
	for i := range len(s) {
		c := s[i]
		if !needsEscape[c] {
			continue
		}
		dst, start = append(dst, s[start:i]...), i+1
		if letter := escaped[c]; letter != 0 {
			dst = append(dst, '\\', letter)
		} else {
			dst = append(dst, '\\', 'u', '0', '0', hex[c>>4], hex[c&0xf])
		}
	}
	return append(append(dst, s[start:]...), '"')
}

// String decodes a checked value, and reports whether it is a string.
func String(value []byte) (string, bool) {
	if at(value, 0) != '"' {
		return "", false
	}
	return string(unquote(value)), true
}

// unquote decodes a checked string. The result may share its bytes.
func unquote(literal []byte) []byte {
	if inside := literal[1 : len(literal)-1]; bytes.IndexByte(inside, '\\') < 0 {
		return inside
	}
	s := decode(literal)
	if s.head != 0 {
		s.text = append([]byte("\ufffd"), s.text...)
	}
	if s.tail != 0 {
		s.text = append(s.text, "\ufffd"...)
	}
	return s.text
}

// A slice is part of a JavaScript string, which may have been cut inside a
// surrogate pair at either end.
type slice struct {
	head, tail rune // the halves; zero where the cut was clean
	text       []byte
}

// decode reads a checked string into new memory.
func decode(literal []byte) slice {
	rest := literal[1 : len(literal)-1]
	s := slice{text: make([]byte, 0, len(rest))}
	for first := true; ; first = false {
		plain, escape, found := bytes.Cut(rest, []byte{'\\'})
		if s.text = append(s.text, plain...); !found {
			return s
		}
		if escape[0] != 'u' {
			s.text, rest = append(s.text, unescaped[escape[0]]), escape[1:]
			continue
		}
		r := hex4(escape[1:])
		rest = escape[5:]
		isLow := utf16.IsSurrogate(r) && r >= 0xdc00
		switch {
		case isLow && first && len(plain) == 0:
			s.head = r
			continue
		case !utf16.IsSurrogate(r) || isLow:
		case len(rest) == 0:
			s.tail = r
			continue
		case bytes.HasPrefix(rest, []byte(`\u`)):
			if pair := utf16.DecodeRune(r, hex4(rest[2:])); pair != utf8.RuneError {
				r, rest = pair, rest[6:]
			}
		}
		s.text = utf8.AppendRune(s.text, r)
	}
}

// hex4 reads four hexadecimal digits, or returns -1.
func hex4(b []byte) rune {
	if len(b) < 4 {
		return -1
	}
	n, err := strconv.ParseUint(string(b[:4]), 16, 16)
	if err != nil {
		return -1
	}
	return rune(n)
}
