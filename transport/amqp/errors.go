package amqp

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

// refused reports whether err is the broker's refusal with this code and, if
// any phrases are given, one of them in its reason.
func refused(err error, code int, phrases ...string) bool {
	e, ok := errors.AsType[*amqp091.Error](err)
	return ok && e.Server && e.Code == code && (len(phrases) == 0 ||
		slices.ContainsFunc(phrases, func(p string) bool { return strings.Contains(e.Reason, p) }))
}

// missing reports whether err says that a queue or exchange does not exist.
// The broker uses the same code for a queue whose node is down.
func missing(err error) bool {
	return refused(err, amqp091.NotFound, "no queue '", "no exchange '")
}

// noSuchName is the answer of a broker that could be asked about name safely.
func noSuchName(name string) error {
	return &amqp091.Error{Server: true, Code: amqp091.NotFound, Reason: "NOT_FOUND - no queue '" + name + "', or no such exchange"}
}

// reasonOf is the broker's own explanation, with control characters escaped:
// it repeats names that others chose.
func reasonOf(e *amqp091.Error) string {
	quoted := strconv.Quote(e.Reason)
	return quoted[1 : len(quoted)-1]
}

// classify turns an error of the library into one of the driver contract.
func (l *link) classify(err error) error {
	e, ok := errors.AsType[*amqp091.Error](err)
	if !ok {
		return err
	}
	if l.down() {
		return l.downError()
	}
	var kind error
	switch {
	case isLog(e):
		return errLog
	case missing(e):
		kind = messaging.ErrNotFound
	case refused(e, amqp091.AccessRefused, "reserved prefix", "on the default exchange", "internal exchange", "deletion of system"),
		refused(e, amqp091.PreconditionFailed), refused(e, amqp091.CommandInvalid):
		kind = messaging.ErrInvalid
	case refused(e, amqp091.ResourceLocked), refused(e, amqp091.AccessRefused, "in exclusive use"):
		kind = messaging.ErrNameTaken
	case refused(e, amqp091.AccessRefused):
		kind = messaging.ErrUnauthorized
	case refused(e, amqp091.NotImplemented), refused(e, amqp091.InternalError, "deprecated"):
		kind = messaging.ErrUnsupported
	default:
		return errors.New(reasonOf(e))
	}
	return fmt.Errorf("%w: %s", kind, reasonOf(e))
}
