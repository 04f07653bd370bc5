package broker

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// limits are what a queue's settings and arguments ask for.
type limits struct {
	expires    time.Duration // 0 is never
	messageTTL time.Duration // negative is none
	maxLength  int           // negative is none
	dropHead   bool          // at maxLength, rather than refuse

	deadLetters bool // rejected and expired messages go to deadExchange
	rekey       bool // with deadKey

	deadExchange, deadKey string
}

// placementArguments say how a cluster keeps a queue, and change nothing on one node.
var placementArguments = []string{
	"x-queue-type", "x-queue-mode", "x-queue-version", "x-queue-leader-locator", "x-queue-master-locator",
	"x-quorum-initial-group-size", "x-quorum-target-group-size", "x-dead-letter-strategy",
}

func limitsOf(spec messaging.Queue) (limits, error) {
	args := arguments{owner: fmt.Sprintf("queue %q", spec.Name), values: spec.Arguments}
	l := limits{
		expires:    cmp.Or(spec.Expires, max(args.milliseconds("x-expires"), 0)),
		messageTTL: args.milliseconds("x-message-ttl"),
		maxLength:  cmp.Or(spec.MaxLength, int(min(args.number("x-max-length"), math.MaxInt32))),
	}
	l.dropHead = args.choice("x-overflow", "drop-head", "reject-publish") != "reject-publish" && spec.MaxLength == 0
	l.deadExchange, l.deadLetters = args.text("x-dead-letter-exchange")
	l.deadKey, l.rekey = args.text("x-dead-letter-routing-key")
	if l.rekey && !l.deadLetters {
		args.fail(messaging.ErrInvalid, "x-dead-letter-routing-key", "needs x-dead-letter-exchange")
	}
	if args.number("x-expires") == 0 {
		args.fail(messaging.ErrInvalid, "x-expires", "must be above 0")
	}
	args.choice("x-queue-type", "classic", "quorum")
	args.known = append(args.known, placementArguments...)
	return l, args.check()
}

// arguments reads a declaration's arguments and remembers the first fault.
type arguments struct {
	owner  string
	values map[string]any
	known  []string
	err    error
}

func (a *arguments) fail(kind error, name, problem string) {
	if a.err == nil {
		a.err = fmt.Errorf("%w: the argument %s of %s %s", kind, strconv.Quote(name), a.owner, problem)
	}
}

func (a *arguments) get(name string) (any, bool) {
	a.known = append(a.known, name)
	v, ok := a.values[name]
	return v, ok
}

func (a *arguments) text(name string) (string, bool) {
	v, set := a.get(name)
	s, ok := v.(string)
	if set && (!ok || len(s) > messaging.MaxNameSize) {
		a.fail(messaging.ErrInvalid, name, "must be a string of at most 255 bytes")
	}
	return s, ok
}

func (a *arguments) choice(name string, choices ...string) string {
	s, set := a.text(name)
	if set && !slices.Contains(choices, s) {
		a.fail(messaging.ErrUnsupported, name, fmt.Sprintf("is %q; this broker has %q", s, choices))
	}
	return s
}

// number returns -1 if the argument is not set.
func (a *arguments) number(name string) int64 {
	v, set := a.get(name)
	if !set {
		return -1
	}
	n, err := strconv.ParseInt(canonical(v), 10, 64)
	if err != nil || n < 0 {
		a.fail(messaging.ErrInvalid, name, "must be a whole number, 0 or more")
	}
	return n
}

func (a *arguments) milliseconds(name string) time.Duration {
	return time.Duration(min(a.number(name), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
}

// check refuses any "x-" argument that was not read. Brokers act on no others.
func (a *arguments) check() error {
	for _, name := range slices.Sorted(maps.Keys(a.values)) {
		if strings.HasPrefix(name, "x-") && !slices.Contains(a.known, name) {
			a.fail(messaging.ErrUnsupported, name, "is not implemented by this broker; leave it out, or use RabbitMQ")
		}
	}
	return a.err
}

// canonical spells a value so that numbers of different types compare equal.
func canonical(v any) string {
	if m, ok := v.(map[string]any); ok && len(m) == 0 {
		return "{}"
	}
	encoded, _ := json.Marshal(v)
	return string(encoded)
}

func sameValue(x, y any) bool {
	if s, ok := x.(string); ok {
		return s == y
	}
	return canonical(x) == canonical(y)
}

// ownArguments copies arguments, and checks that they can be stored.
func ownArguments(args map[string]any) (map[string]any, error) {
	if _, err := json.Marshal(args); err != nil {
		return nil, fmt.Errorf("%w: an argument is not plain data: %w", messaging.ErrInvalid, err)
	}
	return maps.Clone(args), nil
}

// A comparison finds the first difference between two declarations.
type comparison struct {
	owner string
	err   error
}

func (c *comparison) setting(name string, has, wants any) {
	if c.err == nil && !sameValue(has, wants) {
		c.err = fmt.Errorf("%w: %s exists with %s %v, not %v; declare it as it is, set Passive, or delete it first",
			messaging.ErrInvalid, c.owner, name, has, wants)
	}
}

func (c *comparison) arguments(has, wants map[string]any) {
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(has)), slices.Sorted(maps.Keys(wants))) {
		if slices.Contains(placementArguments, name) && (has[name] == nil || wants[name] == nil) {
			continue
		}
		if strings.HasPrefix(name, "x-") || name == "alternate-exchange" {
			c.setting(name, orUnset(has[name]), orUnset(wants[name]))
		}
	}
}

func orUnset(v any) any {
	if v == nil {
		return "unset"
	}
	return v
}
