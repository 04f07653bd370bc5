package ext

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
)

// A Socket is the WebSocket under a Conn. The contexts that it gets never end.
type Socket interface {
	Reader(context.Context) (websocket.MessageType, io.Reader, error)
	Write(context.Context, websocket.MessageType, []byte) error
	SetReadLimit(int64)
	// CloseNow drops the connection without waiting for the peer. It may be repeated.
	CloseNow() error
}

// A Conn exchanges frames over a Socket. For the handshake it is used by one
// goroutine, with Expect and WriteNow. From Start on, its other methods may be
// called from any.
type Conn struct {
	socket Socket
	opts   Options
	in     inbox
	out    outbox

	ending  atomic.Pointer[error] // the first reason to end
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup

	// What the heartbeat goes by.
	heard, handling, wrote, writing atomic.Bool

	timerMu sync.Mutex
	timer   *time.Timer
}

// Options say how a started Conn works.
type Options struct {
	Heartbeat time.Duration
	// Handle gets each frame but Ping and Closing, one at a time. An error
	// closes the connection.
	Handle func(Frame) error
	// Fill, if set, is called before each write to append frames that are made
	// only once the socket can take them. Wake asks for a call.
	Fill func(dst []byte) []byte
	// Backlog, if set, is how many bytes may await writing before WaitForRoom
	// waits. A peer that then reads nothing for three heartbeats is dropped.
	Backlog int
}

// MinHeartbeat is the shortest heartbeat that a server grants.
const MinHeartbeat = 100 * time.Millisecond

// Why a connection ends when its peer is still there, or may be.
var (
	ErrSilent  = errors.New("nothing was heard for three heartbeats")
	ErrStalled = errors.New("the peer read nothing for three heartbeats")
)

// NewConn wraps s. Until Start it takes frames of up to handshakeLimit bytes.
func NewConn(s Socket, handshakeLimit int) *Conn {
	c := &Conn{socket: s}
	c.life, c.end = context.WithCancel(context.Background())
	c.in.limit = handshakeLimit
	c.out.wake = make(chan struct{}, 1)
	return c
}

// Start begins reading, writing and heartbeats. Call Wait afterwards.
func (c *Conn) Start(opts Options) {
	c.opts, c.in.limit = opts, MaxFrameSize
	c.socket.SetReadLimit(MaxMessageSize)
	c.startHeartbeat()
	c.running.Go(c.readLoop)
	c.running.Go(c.writeLoop)
}

// Done is closed once the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.life.Done() }

// Context ends with the connection.
func (c *Conn) Context() context.Context { return c.life }

// Err says why the connection has ended, or is about to. It is nil until then.
func (c *Conn) Err() error {
	if err := c.ending.Load(); err != nil {
		return *err
	}
	return nil
}

// Wait returns once the connection has ended and its goroutines are gone.
func (c *Conn) Wait() { c.running.Wait() }

// Drop ends the connection at once.
func (c *Conn) Drop(reason error) {
	c.ending.CompareAndSwap(nil, &reason)
	c.end()
	c.schedule(0, nil)
	_ = c.socket.CloseNow()
}

// closingTime is how long a peer has to hang up after a Closing frame. Hanging
// up first could reset the connection before the peer has read the frame.
const closingTime = time.Second

// Close stops handling frames and sends what is waiting, then the reason. The
// connection ends when the peer hangs up, or soon after if it does not.
func (c *Conn) Close(reason error) {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	if c.ending.CompareAndSwap(nil, &reason) {
		b := c.out.sealed()
		b.B = Append(b.B, TypeClosing, 0, NewError(reason))
		c.Wake()
		c.schedule(closingTime, func() { c.Drop(reason) })
	}
}

// schedule replaces the connection's one timer. A nil f just stops it.
func (c *Conn) schedule(after time.Duration, f func()) {
	c.timerMu.Lock()
	defer c.timerMu.Unlock()
	if c.timer != nil {
		c.timer.Stop()
	}
	if f != nil && c.life.Err() == nil {
		c.timer = time.AfterFunc(after, f)
	}
}

// startHeartbeat looks at the connection twice a heartbeat. It counts those
// ticks and reads no clock, so a pause of this process is not held against
// the peer.
func (c *Conn) startHeartbeat() {
	const patience = 5 // whole ticks, which follow part of one
	var silent, stalled int
	c.schedule(c.opts.Heartbeat/2, func() {
		c.timerMu.Lock()
		if c.Err() != nil {
			c.timerMu.Unlock()
			return
		}
		wrote := c.wrote.Swap(false)
		silent = streak(silent, !c.heard.Swap(false) && !c.handling.Load())
		stalled = streak(stalled, !wrote && c.writing.Load() && c.opts.Backlog > 0)
		isSilent, isStalled := silent >= patience, stalled >= patience
		c.timer.Reset(c.opts.Heartbeat / 2)
		c.timerMu.Unlock()

		switch {
		case isSilent:
			c.Drop(fmt.Errorf("%w of %v", ErrSilent, c.opts.Heartbeat))
		case isStalled:
			c.Drop(fmt.Errorf("%w of %v", ErrStalled, c.opts.Heartbeat))
		case !wrote && !c.writing.Load():
			c.Send(TypePing, 0, nil)
		}
	})
}

func streak(n int, continues bool) int {
	if continues {
		return n + 1
	}
	return 0
}
