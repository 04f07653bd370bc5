package ext

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/coder/websocket"
)

var errText = fmt.Errorf("%w: got a text message", ErrProtocol)

// An inbox holds the bytes that are read but not yet handled.
type inbox struct {
	limit int
	buf   *Buffer // nil while there are none
	next  int
}

// Expect reads a frame of the handshake into body.
func (c *Conn) Expect(t Type, body Body) error {
	f, err := c.read()
	if err != nil {
		return err
	}
	if f.Type != t {
		return f.Unexpected()
	}
	return f.Decode(body)
}

// read returns the next frame, which is valid until the next call. A Closing
// frame is returned as its *Error.
func (c *Conn) read() (Frame, error) {
	for in := &c.in; ; {
		if in.buf != nil {
			f, err := Split(in.buf.B[in.next:], in.limit)
			if in.next += f.Size; f.Type == TypeClosing {
				return Frame{}, closingReason(f)
			} else if f.Size > 0 || err != nil {
				return f, err
			}
			in.compact()
		}
		if err := c.readMessage(); err != nil {
			return Frame{}, err
		}
	}
}

func closingReason(f Frame) error {
	reason := new(Error)
	if err := f.Decode(reason); err != nil {
		return err
	}
	return reason
}

func (in *inbox) compact() {
	if in.next == len(in.buf.B) {
		in.buf.Free()
		in.buf = nil
	} else if in.next > 0 {
		in.buf.B = in.buf.B[:copy(in.buf.B, in.buf.B[in.next:])]
	}
	in.next = 0
}

// readMessage adds one WebSocket message to the inbox, which grows with the
// bytes that arrive and never by what a header claims.
func (c *Conn) readMessage() error {
	c.handling.Store(false)
	typ, r, err := c.socket.Reader(context.Background())
	if err != nil {
		return err
	}
	if c.in.buf == nil {
		c.in.buf = NewBuffer()
	}
	for buf := c.in.buf; err == nil; {
		buf.Reserve(1 << 10)
		var n int
		n, err = r.Read(buf.B[len(buf.B):cap(buf.B)])
		buf.B = buf.B[:len(buf.B)+n]
		c.heard.Store(true)
	}
	c.handling.Store(true)
	switch {
	case err != io.EOF: //nolint:errorlint // a wrapped EOF is a message cut short
		return err
	case typ != websocket.MessageBinary:
		return errText
	}
	return nil
}

func (c *Conn) readLoop() {
	for c.Err() == nil {
		f, err := c.read()
		if err != nil && !errors.Is(err, ErrProtocol) {
			c.Drop(err)
			return
		}
		if err == nil && f.Type != TypePing && c.Err() == nil {
			err = c.opts.Handle(f)
		}
		if err != nil {
			c.Close(err)
		}
	}
	c.awaitHangUp()
}

// awaitHangUp discards input until the socket fails, and ends the connection.
func (c *Conn) awaitHangUp() {
	for {
		_, r, err := c.socket.Reader(context.Background())
		if err == nil {
			_, err = io.Copy(io.Discard, r)
		}
		if err != nil {
			c.Drop(err)
			return
		}
	}
}
