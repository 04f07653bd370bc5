package ext

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"unicode"

	"github.com/ferrymq/ferry/messaging"
)

// An Error is a failure as it crosses the wire. errors.Is finds in it the
// sentinels of package messaging that the original had.
type Error struct {
	Kinds uint64 // a bit for each of kinds
	Text  string
}

var kinds = [...]error{
	messaging.ErrInvalid, messaging.ErrUnauthorized, messaging.ErrUnsupported, messaging.ErrNotFound, messaging.ErrNoRoute,
	messaging.ErrNameTaken, messaging.ErrEmpty, messaging.ErrBlocked, messaging.ErrUnconfirmed, messaging.ErrClosed,
}

const maxErrorSize = 2 << 10

// NewError prepares err for the wire.
func NewError(err error) *Error {
	text := err.Error()
	e := &Error{Text: text[:min(len(text), maxErrorSize)]}
	for i, kind := range kinds {
		if errors.Is(err, kind) {
			e.Kinds |= 1 << i
		}
	}
	return e
}

func (e *Error) Error() string { return Printable(e.Text) }

// Is reports whether target is among the error's kinds.
func (e *Error) Is(target error) bool {
	for i, kind := range kinds {
		if target == kind {
			return e.Kinds&(1<<i) != 0
		}
	}
	return false
}

func (e *Error) code(c *coder) {
	number(c, &e.Kinds, math.MaxUint64)
	c.text(&e.Text)
}

// TooLarge is the error for a body over the server's limit.
func TooLarge(size, limit int) error {
	return fmt.Errorf("%w: the body has %d bytes and this server takes %d; send less, or raise its limit on message size", messaging.ErrInvalid, size, limit)
}

// Printable makes a peer's text safe for a log or a terminal.
func Printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return unicode.ReplacementChar
	}, s)
}
