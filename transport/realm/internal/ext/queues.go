package ext

import (
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"

	"github.com/ferrymq/ferry/messaging"
)

// Queues are what Declare creates. Make them with NewQueues.
type Queues []messaging.Queue

const maxArguments = 64

// NewQueues checks that the wire can carry queues, and copies them with each
// argument as a bool, an int64, a float64 or a string.
func NewQueues(queues []messaging.Queue) (Queues, error) {
	queues = slices.Clone(queues)
	for i, q := range queues {
		plain := maps.Clone(q.Arguments)
		for name, value := range q.Arguments {
			switch v := reflect.ValueOf(value); {
			case v.Kind() == reflect.Bool:
				plain[name] = v.Bool()
			case v.Kind() == reflect.String:
				plain[name] = v.String()
			case v.CanInt():
				plain[name] = v.Int()
			case v.CanUint() && v.Uint() <= math.MaxInt64:
				plain[name] = int64(v.Uint())
			case v.CanFloat():
				plain[name] = v.Float()
			default:
				return nil, fmt.Errorf("%w: the argument %q of queue %q is a %T; a realm takes booleans, numbers and strings",
					messaging.ErrUnsupported, name, q.Name, value)
			}
		}
		queues[i].Arguments = plain
	}
	return queues, Queues(queues).CheckSizes()
}

// CheckSizes refuses queues that are too many for one frame, or whose
// arguments are too many or too long.
func (qs Queues) CheckSizes() error {
	size := 0
	for _, q := range qs {
		if len(q.Arguments) > maxArguments {
			return fmt.Errorf("%w: queue %q has over %d arguments", messaging.ErrInvalid, q.Name, maxArguments)
		}
		for name, value := range q.Arguments {
			text, _ := value.(string)
			if max(len(name), len(text)) > messaging.MaxNameSize {
				return fmt.Errorf("%w: the argument %.32q of queue %q has a name or value of over %d bytes", messaging.ErrInvalid, name, q.Name, messaging.MaxNameSize)
			}
			size += len(name) + len(text) + 16
		}
	}
	if len(qs) > MaxList || size > MaxFrameSize/4 {
		return fmt.Errorf("%w: a Topology may have %d queues and 4 MiB of arguments; declare the rest separately", messaging.ErrInvalid, MaxList)
	}
	return nil
}

func (qs *Queues) code(c *coder) {
	list(c, (*[]messaging.Queue)(qs), MaxList, func(q *messaging.Queue) {
		c.text(&q.Name)
		c.flags(&q.Transient, &q.Exclusive, &q.AutoDelete, &q.Passive)
		c.duration(&q.Expires)
		c.count(&q.MaxLength)

		names := slices.Sorted(maps.Keys(q.Arguments))
		list(c, &names, maxArguments, func(name *string) {
			c.text(name)
			value := codeArgument(c, q.Arguments[*name])
			if c.writing {
				return
			}
			if q.Arguments == nil {
				q.Arguments = make(map[string]any)
			}
			q.Arguments[*name] = value
		})
	})
}

// The kinds of argument.
const (
	boolArgument uint8 = iota
	intArgument
	floatArgument
	textArgument
)

// codeArgument writes value, or returns the one that it reads.
func codeArgument(c *coder, value any) any {
	var (
		kind  uint8
		truth bool
		bits  uint64
		text  string
	)
	switch v := value.(type) {
	case bool:
		kind, truth = boolArgument, v
	case int64:
		kind, bits = intArgument, uint64(v)
	case float64:
		kind, bits = floatArgument, math.Float64bits(v)
	case string:
		kind, text = textArgument, v
	}
	number(c, &kind, uint64(textArgument))
	switch kind {
	case boolArgument:
		c.flags(&truth)
		return truth
	case intArgument:
		number(c, &bits, math.MaxUint64)
		return int64(bits)
	case floatArgument:
		number(c, &bits, math.MaxUint64)
		return math.Float64frombits(bits)
	}
	c.text(&text)
	return text
}
