package ext

import (
	"encoding/binary"
	"math"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/transport/driver"
)

// This file has the frames that come with every message. Coding them
// allocates nothing.

const recordSizeSize = 4

// BeginPublish starts a Publish frame. Add to it with AppendRecord, then call End.
func BeginPublish(dst []byte, id uint64, mandatory bool) []byte {
	c := coder{writing: true, b: Begin(dst, TypePublish, id)}
	c.flags(&mandatory)
	return c.b
}

// AppendRecord adds a message to a Publish frame.
func AppendRecord(dst []byte, m *driver.Outbound, from string) []byte {
	start := len(dst)
	dst = record.Append(append(dst, 0, 0, 0, 0), m, from)
	binary.LittleEndian.PutUint32(dst[start:], uint32(len(dst)-start-recordSizeSize))
	return dst
}

func (c *coder) takeRecord() []byte {
	size := c.take(recordSizeSize)
	if size == nil {
		return nil
	}
	return c.take(int(binary.LittleEndian.Uint32(size)))
}

// Records passes each record of a Publish frame, unchecked, to visit.
func (f Frame) Records(visit func(rec []byte)) (mandatory bool, err error) {
	c := coder{b: f.Body}
	c.flags(&mandatory)
	for n := 0; n < MaxRecords && len(c.b) > 0; n++ {
		if rec := c.takeRecord(); !c.failed {
			visit(rec)
		}
	}
	return mandatory, f.finish(&c)
}

// A Delivery is what precedes a record in a Deliver frame.
type Delivery struct {
	Tag         uint64
	Attempt     int
	Redelivered bool
}

func (d *Delivery) code(c *coder) {
	number(c, &d.Tag, math.MaxUint64)
	c.count(&d.Attempt)
	c.flags(&d.Redelivered)
}

// AppendDelivery adds a message to a Deliver frame.
func AppendDelivery(dst []byte, d Delivery, r record.Record) []byte {
	c := coder{writing: true, b: dst}
	d.code(&c)
	return append(binary.LittleEndian.AppendUint32(c.b, uint32(len(r))), r...)
}

// CutDelivery takes the first message, with its record unchecked, off what is
// left of a Deliver frame's body.
func CutDelivery(body []byte) (d Delivery, rec, rest []byte, err error) {
	c := coder{b: body}
	d.code(&c)
	if rec = c.takeRecord(); c.failed {
		return Delivery{}, nil, nil, Frame{Type: TypeDeliver}.malformed()
	}
	return d, rec, c.b, nil
}

// A Settle gives one outcome to Count deliveries, whose tags run on from Tag.
type Settle struct {
	driver.Settlement
	Count int
}

func (s *Settle) code(c *coder) {
	number(c, &s.Outcome, uint64(driver.Dead))
	number(c, &s.Tag, math.MaxUint64)
	number(c, &s.Count, MaxPrefetch)
	switch s.Outcome {
	case driver.Ack:
	case driver.Retry:
		c.duration(&s.Delay)
	case driver.Dead:
		c.text(&s.Reason)
	}
}

func appendSettle(dst []byte, stream uint64, s *Settle) []byte {
	c := coder{writing: true, b: Begin(dst, TypeSettle, stream)}
	s.code(&c)
	return End(c.b, len(dst))
}

// Settle decodes a Settle frame.
func (f Frame) Settle() (s Settle, err error) {
	c := coder{b: f.Body}
	s.code(&c)
	return s, f.finish(&c)
}
