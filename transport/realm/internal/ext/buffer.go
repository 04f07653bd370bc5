package ext

import "sync"

// A Buffer is pooled scratch space, so that an idle connection holds none.
type Buffer struct{ B []byte }

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// NewBuffer returns an empty Buffer.
func NewBuffer() *Buffer { return buffers.Get().(*Buffer) }

// Free gives b up. It may be nil.
func (b *Buffer) Free() {
	const worthKeeping = 2 << 20
	if b != nil && cap(b.B) <= worthKeeping {
		b.B = b.B[:0]
		buffers.Put(b)
	}
}
