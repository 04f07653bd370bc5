package ext

import (
	"slices"
	"sync"
)

// A Buffer is pooled scratch space, so that an idle connection holds none.
type Buffer struct{ B []byte }

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// NewBuffer returns an empty Buffer.
func NewBuffer() *Buffer { return buffers.Get().(*Buffer) }

// Reserve makes room for n more bytes. It doubles, where append would copy a
// large buffer many times over.
func (b *Buffer) Reserve(n int) {
	if cap(b.B)-len(b.B) < n {
		b.B = slices.Grow(b.B, max(n, len(b.B)))
	}
}

// Free gives b up. It may be nil.
func (b *Buffer) Free() {
	const worthKeeping = 4 << 20
	if b != nil && cap(b.B) <= worthKeeping {
		b.B = b.B[:0]
		buffers.Put(b)
	}
}
