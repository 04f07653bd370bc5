package record

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// ErrMalformed reports bytes that are not a record within the limits of
// package messaging. It is a messaging.ErrInvalid.
var ErrMalformed = fmt.Errorf("%w: the message is malformed or over a size limit", messaging.ErrInvalid)

// Parse checks untrusted bytes and copies them into a Record, allocating once.
func Parse(b []byte) (Record, error) {
	offset, ok := checkedOffset(b)
	if !ok {
		return "", ErrMalformed
	}
	r := Record(b)
	var in driver.Inbound
	if err := decodeHead(r[:offset], &in, noHeaders); err != nil {
		return "", err
	}
	return r, nil
}

// Decode is Parse and Record.Decode in one, with less copying. It keeps no
// reference to b. After an error, in holds nothing of use.
func Decode(b []byte, in *driver.Inbound) error {
	offset, ok := checkedOffset(b)
	if !ok {
		return ErrMalformed
	}
	if offset < len(b) {
		in.Body = bytes.Clone(b[offset:])
	}
	return decodeHead(Record(b[:offset]), in, publicHeaders)
}

func checkedOffset(b []byte) (offset int, ok bool) {
	if len(b) < fixedSize {
		return 0, false
	}
	offset = int(binary.LittleEndian.Uint32(b[bodyOffsetAt:]))
	return offset, fixedSize <= offset && offset <= min(len(b), maxHeadSize) && len(b)-offset <= messaging.MaxBodySize
}

// A headerChoice says which headers are put in the map. All are checked.
type headerChoice uint8

const (
	noHeaders headerChoice = iota
	publicHeaders
	allHeaders
)

// decodeHead reads all that comes before the body.
func decodeHead(head Record, in *driver.Inbound, keep headerChoice) error {
	c := head.cursor()
	count, size := c.properties(head, in), 0
	for range count {
		name, value := c.header()
		size += len(name) + len(value)
		if keep == allHeaders || keep == publicHeaders && !driver.ReservedHeader(name) {
			if in.Headers == nil {
				in.Headers = make(map[string]string, count)
			}
			in.Headers[name] = value
		}
	}
	if c.failed || c.left() > 0 || size > messaging.MaxHeadersSize || head[0]&^knownFlags != 0 {
		return ErrMalformed
	}
	return nil
}

// A cursor reads fields in turn. Once one is bad, all that follow are zero.
type cursor struct {
	bytes  string
	at     int
	failed bool
}

func (r Record) cursor() cursor { return cursor{bytes: string(r), at: fixedSize} }

func (c *cursor) left() int { return len(c.bytes) - c.at }

// properties reads up to the headers, and returns their count.
func (c *cursor) properties(head Record, in *driver.Inbound) int {
	route := c.route(head[0])
	switch route.Form {
	case ToTopic:
		in.Topic = route.Address
	case ToQueue:
		in.Queue = route.Address
	case ToExchange:
		in.Exchange = route.Address
	default:
		c.fail()
	}
	in.RoutingKey, in.From, in.ID = route.RoutingKey, route.From, c.name()
	in.Call, in.Transient = head[0]&flagCall != 0, head.Transient()
	expires := head.Expires()
	if expires < 0 || route.Address == "" {
		c.fail()
	} else if expires > 0 {
		in.Expires = time.Unix(0, expires)
	}

	present := c.number(knownFields)
	if present == 0 {
		return 0
	}
	for i, s := range optionalTexts(&in.Message) {
		if present&(1<<i) != 0 {
			*s = c.name()
		}
	}
	if present&hasTTL != 0 {
		in.TTL = time.Duration(c.number(math.MaxInt64))
	}
	if present&hasTimestamp != 0 {
		in.Timestamp = time.Unix(int64(c.number(math.MaxUint64)), 0)
	}
	if present&hasPriority != 0 {
		in.Priority = uint8(c.number(math.MaxUint8))
	}
	if present&hasFailure != 0 {
		in.Failure = &messaging.RemoteError{Code: c.text(driver.MaxReasonSize), Message: c.text(driver.MaxReasonSize)}
	}
	if present&hasHeaders != 0 {
		return int(c.number(min(messaging.MaxHeaders, uint64(c.left()/2))))
	}
	return 0
}

func (c *cursor) route(flags byte) Route {
	return Route{Form: Form(flags & formMask), Address: c.name(), RoutingKey: c.name(), From: c.name()}
}

func (c *cursor) header() (name, value string) { return c.name(), c.text(messaging.MaxHeadersSize) }

func (c *cursor) name() string { return c.text(messaging.MaxNameSize) }

func (c *cursor) text(limit uint64) string {
	n := c.number(limit)
	if n > uint64(c.left()) {
		c.fail()
		return ""
	}
	start := c.at
	c.at += int(n)
	return c.bytes[start:c.at]
}

func (c *cursor) number(limit uint64) (n uint64) {
	for shift := 0; shift < 64 && c.at < len(c.bytes); shift += 7 {
		b := c.bytes[c.at]
		c.at++
		if n |= uint64(b&0x7f) << shift; n > limit {
			break
		} else if b < 0x80 {
			return n
		}
	}
	c.fail()
	return 0
}

func (c *cursor) fail() { c.at, c.failed = len(c.bytes), true }
