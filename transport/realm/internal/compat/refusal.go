package compat

import (
	"errors"
	"fmt"
	"strings"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

var (
	errRateLimited = errors.New("over one of the server's limits")
	errRefused     = errors.New("refused by the server")
)

// The codes of an ERROR event.
const (
	codeDuplicateName = "-3"
	codeAnonymous     = "-4"
	codeNeedsE2EE     = "-6"
)

// refusalIn returns the refusal that an event is, or nil.
func (s *socket) refusalIn(name string, arg []byte) error {
	switch name {
	case "AUTH_FAIL":
		return s.quoting(messaging.ErrUnauthorized, textOf(arg, "message"))
	case "RATE_LIMITED":
		return s.quoting(errRateLimited, textOf(arg, "reason"))
	case "ERROR":
		if _, isNotice := sio.String(arg); isNotice { // to a producer whose name has a new holder
			return nil
		}
		switch string(memberOf(arg, "code")) {
		case codeDuplicateName:
			return fmt.Errorf("%w: another consumer is connected with this name", messaging.ErrNameTaken)
		case codeAnonymous:
			return s.quoting(messaging.ErrUnauthorized, textOf(arg, "message"))
		case codeNeedsE2EE:
			return unsupported("end-to-end encryption", "this realm requires it, so use one that does not")
		}
		return s.quoting(errRefused, textOf(arg, "message"))
	}
	return nil
}

// quoting wraps kind with the server's words, less any secret that they repeat.
func (s *socket) quoting(kind error, words string) error {
	for _, secret := range s.secrets {
		if secret != "" {
			words = strings.ReplaceAll(words, secret, "…")
		}
	}
	return fmt.Errorf("%w: %.300q", kind, words)
}
