package compat

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/transport/realm/internal/endpoint"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const (
	// maxMessageSize bounds a frame, a packet's attachments and a chunked
	// message. The largest body fits in each of its encodings.
	maxMessageSize = 72 << 20
	maxReadDepth   = 10_000
)

var errLeft = errors.New("left")

// A handler hears a socket's events, but for refusals, on its reader.
type handler func(s *socket, name string, arg []byte, attachments [][]byte)

// A socket is one Socket.IO connection that the server has admitted.
type socket struct {
	link    *link
	ws      *endpoint.Socket
	handle  handler // may be nil
	id      string
	secrets []string

	maxPayload                int64
	pingInterval, pingTimeout time.Duration

	life context.Context
	end  context.CancelCauseFunc
	done chan struct{} // closed once its goroutines have returned and its rounds ended
	wake chan struct{} // rings the writer

	adopted atomic.Bool // its loss is the link's
	heard   atomic.Bool // since the last heartbeat
	paused  atomic.Bool // the reader waits for its handler to have room
	pongDue atomic.Bool

	outbox
}

// adopt makes the link end if the socket is lost. Until then its loss is only
// the failure of the call that is setting it up.
func (s *socket) adopt() {
	s.adopted.Store(true)
	if s.life.Err() != nil {
		s.link.end(context.Cause(s.life))
	}
}

// discard ends a socket that was never adopted, and waits for it.
func (s *socket) discard() {
	s.end(errLeft)
	<-s.done
}

// leave waits until the server has handled what was sent, then says goodbye.
// When it returns nil, the server has freed the socket's name.
func (s *socket) leave(ctx context.Context) error {
	s.adopted.Store(false)
	defer s.discard()
	if err := s.ask(ctx); err != nil {
		return err
	}
	s.sayGoodbye()
	select {
	case <-s.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *socket) run() {
	defer close(s.done)
	var loops sync.WaitGroup
	loops.Go(func() { s.end(s.readLoop()) })
	loops.Go(func() { s.end(s.writeLoop()) })
	s.end(s.heartbeat())
	cause := context.Cause(s.life)
	if s.adopted.Load() {
		s.link.end(cause)
	}
	_ = s.ws.CloseNow()
	loops.Wait()
	s.shut(cause)
}

// heartbeat returns when the socket ends, or with an error if it goes silent.
func (s *socket) heartbeat() error {
	period, patience := s.pingInterval, s.pingInterval+s.pingTimeout
	own := s.link.endpoint.Heartbeat
	if own > 0 {
		period, patience = min(period, own), 3*own
	}
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for silence := time.Duration(0); silence < patience; {
		select {
		case <-s.life.Done():
			return nil
		case <-ticker.C:
		}
		silence += period
		switch {
		case s.paused.Load():
			silence = 0
			s.pong() // the ping is behind messages that there is no room to read
		case s.heard.Swap(false):
			silence = 0
		case own > 0:
			_, _ = s.submit(0, false) // any answer will do
		}
	}
	return fmt.Errorf("the server has been silent for %v", patience)
}

func (s *socket) read(ctx context.Context) ([]byte, error) {
	_, frame, err := s.ws.Read(ctx)
	s.heard.Store(true)
	return frame, err
}

func (s *socket) write(ctx context.Context, frame []byte) error {
	return s.ws.Write(ctx, websocket.MessageText, frame)
}

func (s *socket) readLoop() error {
	for {
		p, err := s.nextPacket(context.Background())
		if err != nil {
			return err
		}
		attachments, err := s.readAttachments(p.Attachments)
		if err != nil {
			return err
		}
		if p.Type == sio.Ack {
			s.answered(p.AckID)
			continue
		}
		name, arg, err := p.Event(maxReadDepth)
		if err != nil { // one client's message must not cost the others their link
			s.link.listener.Warn(fmt.Errorf("skipped an event from the server: %w", err))
		} else if refusal := s.refusalIn(name, arg); refusal != nil {
			s.refused(refusal)
			if name == "AUTH_FAIL" && string(memberOf(arg, "code")) == "401" {
				return refusal // no longer admitted, so no PING would be answered
			}
		} else if s.handle != nil {
			s.handle(s, name, arg, attachments)
		}
	}
}

func (s *socket) readAttachments(count int) (attachments [][]byte, err error) {
	for size := 0; len(attachments) < count; {
		kind, frame, err := s.ws.Read(context.Background())
		if err != nil {
			return nil, err
		}
		s.heard.Store(true)
		switch size += len(frame); {
		case size > maxMessageSize:
			return nil, fmt.Errorf("a message's attachments are over %d bytes", maxMessageSize)
		case kind == websocket.MessageBinary:
			attachments = append(attachments, frame)
		case len(frame) == 1 && frame[0] == sio.Ping:
			s.pong()
		default:
			return nil, fmt.Errorf("%w: an attachment is missing", sio.ErrMalformed)
		}
	}
	return attachments, nil
}

func ring(bell chan struct{}) {
	select {
	case bell <- struct{}{}:
	default:
	}
}
