package ext

import (
	"encoding/binary"
	"math"
	"time"
)

// A Body is what a frame carries.
type Body interface {
	// code passes each field to c in wire order, so that one method both
	// writes and reads the body.
	code(c *coder)
}

// A coder appends fields to b, or reads them off it. After a bad field it
// reads only zeros.
type coder struct {
	b       []byte
	writing bool
	failed  bool
}

func (c *coder) fail() { c.b, c.failed = nil, true }

// number codes a uvarint, which when read must be at most limit.
func number[N ~uint8 | ~int | ~int64 | ~uint64](c *coder, n *N, limit uint64) {
	if c.writing {
		c.b = binary.AppendUvarint(c.b, uint64(*n))
		return
	}
	value, size := binary.Uvarint(c.b)
	if size <= 0 || value > limit {
		c.fail()
		return
	}
	*n, c.b = N(value), c.b[size:]
}

func (c *coder) count(n *int) { number(c, n, math.MaxInt) }

func (c *coder) duration(d *time.Duration) { number(c, d, math.MaxInt64) }

// flags codes booleans as the bits of one number, from bit 0.
func (c *coder) flags(flags ...*bool) {
	var bits uint64
	for i, f := range flags {
		if c.writing && *f {
			bits |= 1 << i
		}
	}
	if number(c, &bits, 1<<len(flags)-1); !c.writing {
		for i, f := range flags {
			*f = bits&(1<<i) != 0
		}
	}
}

func (c *coder) text(s *string) {
	size := len(*s)
	if c.count(&size); c.writing {
		c.b = append(c.b, *s...)
	} else {
		*s = string(c.take(size))
	}
}

// take reads size bytes without copying them.
func (c *coder) take(size int) (b []byte) {
	if size < 0 || size > len(c.b) {
		c.fail()
		return nil
	}
	b, c.b = c.b[:size:size], c.b[size:]
	return b
}

// list codes a count and that many entries. It allocates only for entries
// that are there, whatever the count claims.
func list[T any](c *coder, entries *[]T, limit uint64, entry func(*T)) {
	n := len(*entries)
	number(c, &n, limit)
	for i := 0; i < n && !c.failed; i++ {
		if !c.writing {
			*entries = append(*entries, *new(T))
		}
		entry(&(*entries)[i])
	}
}
