package record

import (
	"encoding/binary"
	"math"
	"strings"
	"time"

	"github.com/ferrymq/ferry/transport/driver"
)

// New encodes m, which is within the limits of package messaging. It
// allocates once unless the headers are long.
func New(m *driver.Outbound, from string) Record {
	var scratch [512]byte
	head := appendHead(scratch[:0], m, from)
	var b strings.Builder
	b.Grow(len(head) + len(m.Body))
	b.Write(head)
	b.Write(m.Body)
	return Record(b.String())
}

// Append is New onto the end of dst.
func Append(dst []byte, m *driver.Outbound, from string) []byte {
	return append(appendHead(dst, m, from), m.Body...)
}

func appendHead(dst []byte, m *driver.Outbound, from string) []byte {
	start := len(dst)
	flags, address := byte(ToTopic), m.Topic
	if m.Queue != "" {
		flags, address = byte(ToQueue), m.Queue
	} else if m.Exchange != "" {
		flags, address = byte(ToExchange), m.Exchange
	}
	flags |= byte(bit(m.Call, flagCall) | bit(m.Transient, flagTransient))
	dst = append(dst, flags, 0, 0, 0, 0)
	dst = binary.LittleEndian.AppendUint64(dst, uint64(unixNano(m.Expires)))
	for _, s := range [...]string{address, m.RoutingKey, from, m.ID} {
		dst = appendText(dst, s)
	}

	texts := optionalTexts(&m.Message)
	present := bit(m.TTL > 0, hasTTL) | bit(!m.Timestamp.IsZero(), hasTimestamp) | bit(m.Priority != 0, hasPriority) |
		bit(m.Failure != nil, hasFailure) | bit(len(m.Headers) > 0, hasHeaders)
	for i, s := range texts {
		present |= bit(*s != "", 1<<i)
	}
	dst = binary.AppendUvarint(dst, present)
	for _, s := range texts {
		if *s != "" {
			dst = appendText(dst, *s)
		}
	}
	if present&hasTTL != 0 {
		dst = binary.AppendUvarint(dst, uint64(m.TTL))
	}
	if present&hasTimestamp != 0 {
		dst = binary.AppendUvarint(dst, uint64(m.Timestamp.Unix()))
	}
	if present&hasPriority != 0 {
		dst = binary.AppendUvarint(dst, uint64(m.Priority))
	}
	if present&hasFailure != 0 {
		dst = appendText(appendText(dst, m.Failure.Code), m.Failure.Message)
	}
	if present&hasHeaders != 0 {
		dst = binary.AppendUvarint(dst, uint64(len(m.Headers)))
		for name, value := range m.Headers {
			dst = appendText(appendText(dst, name), value)
		}
	}
	binary.LittleEndian.PutUint32(dst[start+bodyOffsetAt:], uint32(len(dst)-start))
	return dst
}

func appendText(dst []byte, s string) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(s))), s...)
}

func bit(set bool, value uint64) uint64 {
	if set {
		return value
	}
	return 0
}

// unixNano is 0 for the zero time, and clamps others to the positive int64s.
func unixNano(t time.Time) int64 {
	switch {
	case t.IsZero():
		return 0
	case t.Unix() >= math.MaxInt64/int64(time.Second):
		return math.MaxInt64
	case t.Unix() <= 0:
		return 1
	}
	return t.UnixNano()
}
