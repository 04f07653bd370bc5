package sio

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"unicode/utf8"
)

// Messages pass through as the bytes that their producer wrote, so JSON is
// checked once and then only sliced. encoding/json offers neither a depth
// limit nor a way to find a value's bounds without copying it.

// ErrTooDeep reports JSON that nests past the limit.
var ErrTooDeep = errors.New("JSON nests too deeply")

var errSyntax = fmt.Errorf("%w: not valid JSON in UTF-8", ErrMalformed)

// Check reports whether data is one JSON value, in UTF-8, whose arrays and
// objects nest at most maxDepth deep. Its error is ErrMalformed or ErrTooDeep.
func Check(data []byte, maxDepth int) error {
	end := checkValue(data, skipSpace(data, 0), maxDepth)
	if end == tooDeep {
		return ErrTooDeep
	}
	if end < 0 || skipSpace(data, end) != len(data) || !utf8.Valid(data) {
		return errSyntax
	}
	return nil
}

// What the check functions return in place of the offset after a value.
const (
	invalid = -1
	tooDeep = -2
)

func checkValue(b []byte, i, depth int) int {
	if i >= len(b) {
		return invalid
	}
	switch b[i] {
	case '"':
		return checkString(b, i)
	case '{', '[':
		if depth <= 0 {
			return tooDeep
		}
		return checkContainer(b, i, depth-1)
	case 't':
		return checkWord(b, i, "true")
	case 'f':
		return checkWord(b, i, "false")
	case 'n':
		return checkWord(b, i, "null")
	}
	return checkNumber(b, i)
}

func checkContainer(b []byte, i, depth int) int {
	isObject, closer := b[i] == '{', byte(']')
	if isObject {
		closer = '}'
	}
	if i = skipSpace(b, i+1); at(b, i) == closer {
		return i + 1
	}
	for {
		if isObject {
			if i = checkString(b, i); i < 0 {
				return i
			}
			if i = skipSpace(b, i); at(b, i) != ':' {
				return invalid
			}
			i = skipSpace(b, i+1)
		}
		if i = checkValue(b, i, depth); i < 0 {
			return i
		}
		switch i = skipSpace(b, i); at(b, i) {
		case closer:
			return i + 1
		case ',':
			i = skipSpace(b, i+1)
		default:
			return invalid
		}
	}
}

func checkString(b []byte, i int) int {
	if at(b, i) != '"' {
		return invalid
	}
	for i++; i < len(b); i++ {
		switch c := b[i]; {
		case !needsEscape[c]:
		case c == '"':
			return i + 1
		case c != '\\':
			return invalid
		default:
			if i++; at(b, i) == 'u' && hex4(b[i+1:]) >= 0 {
				i += 4
			} else if unescaped[at(b, i)] == 0 {
				return invalid
			}
		}
	}
	return invalid
}

func checkWord(b []byte, i int, word string) int {
	if end := i + len(word); end <= len(b) && string(b[i:end]) == word {
		return end
	}
	return invalid
}

func checkNumber(b []byte, i int) int {
	if b[i] == '-' {
		i++
	}
	end := skipDigits(b, i)
	if end == i || b[i] == '0' && end > i+1 {
		return invalid
	}
	if at(b, end) == '.' {
		if i, end = end+1, skipDigits(b, end+1); end == i {
			return invalid
		}
	}
	if c := at(b, end); c == 'e' || c == 'E' {
		if i = end + 1; at(b, i) == '+' || at(b, i) == '-' {
			i++
		}
		if end = skipDigits(b, i); end == i {
			return invalid
		}
	}
	return end
}

// at is b[i], or zero past the end.
func at(b []byte, i int) byte {
	if i < len(b) {
		return b[i]
	}
	return 0
}

func skipDigits(b []byte, i int) int {
	for i < len(b) && '0' <= b[i] && b[i] <= '9' {
		i++
	}
	return i
}

func skipSpace(b []byte, i int) int {
	for i < len(b) && b[i] <= ' ' && (b[i] == ' ' || b[i] == '\n' || b[i] == '\r' || b[i] == '\t') {
		i++
	}
	return i
}

// Members yields the decoded keys and the raw values of an object that has
// passed Check, and nothing for any other value. Both may share its bytes.
func Members(object []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		i := skipSpace(object, 0)
		if at(object, i) != '{' {
			return
		}
		for i = skipSpace(object, i+1); at(object, i) == '"'; {
			keyEnd := skipString(object, i)
			start := skipSpace(object, skipSpace(object, keyEnd)+1)
			end := skipValue(object, start)
			if !yield(unquote(object[i:keyEnd]), object[start:end:end]) {
				return
			}
			i = skipSpace(object, skipSpace(object, end)+1)
		}
	}
}

// Elements yields the raw values of an array that has passed Check, and
// nothing for any other value.
func Elements(array []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		i := skipSpace(array, 0)
		if at(array, i) != '[' {
			return
		}
		for i = skipSpace(array, i+1); i < len(array) && array[i] != ']'; {
			end := skipValue(array, i)
			if !yield(array[i:end:end]) {
				return
			}
			i = skipSpace(array, skipSpace(array, end)+1)
		}
	}
}

// skipValue returns the offset after the checked value at i.
func skipValue(b []byte, i int) int {
	for depth := 0; i < len(b); {
		switch b[i] {
		case '"':
			if i = skipString(b, i); depth == 0 {
				return i
			}
			continue
		case '{', '[':
			depth++
		case '}', ']':
			if depth--; depth == 0 {
				return i + 1
			} else if depth < 0 {
				return i
			}
		case ',', ' ', '\n', '\r', '\t':
			if depth == 0 {
				return i
			}
		}
		i++
	}
	return i
}

// skipString returns the offset after the checked string at i.
func skipString(b []byte, i int) int {
	for {
		i += 1 + bytes.IndexByte(b[i+1:], '"')
		backslashes := 0
		for b[i-1-backslashes] == '\\' {
			backslashes++
		}
		if backslashes%2 == 0 {
			return i + 1
		}
	}
}

// Truthy reports whether JavaScript counts a checked value, or nil, as true.
func Truthy(value []byte) bool {
	switch string(value) {
	case "", "null", "false", "0", `""`:
		return false
	}
	return true
}
