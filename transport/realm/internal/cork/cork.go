// Package cork lets several writes to a connection share a system call. A
// WebSocket library flushes each message, so the gathering is done beneath it.
package cork

import (
	"net"
	"sync"
)

const bufferSize = 128 << 10

// buffers are pooled so that an idle connection holds none.
var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// A Conn gathers what is written between Cork and Uncork.
type Conn struct {
	net.Conn

	mu     sync.Mutex
	buffer *[bufferSize]byte // nil unless corked
	held   int
}

// Cork starts gathering.
func (c *Conn) Cork() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.buffer == nil {
		c.buffer = buffers.Get().(*[bufferSize]byte)
	}
}

// Uncork writes what was gathered, and lets later writes straight through.
func (c *Conn) Uncork() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.buffer == nil {
		return nil
	}
	err := c.flush()
	buffers.Put(c.buffer)
	c.buffer = nil
	return err
}

func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held+len(p) > bufferSize {
		if err := c.flush(); err != nil {
			return 0, err
		}
	}
	if c.buffer == nil || len(p) > bufferSize {
		return c.Conn.Write(p)
	}
	c.held += copy(c.buffer[c.held:], p)
	return len(p), nil
}

func (c *Conn) flush() error {
	if c.held == 0 {
		return nil
	}
	_, err := c.Conn.Write(c.buffer[:c.held])
	c.held = 0
	return err
}
