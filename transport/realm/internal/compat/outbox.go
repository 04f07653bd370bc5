package compat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/coder/websocket"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

const (
	// quietPeriod is how long after one RATE_LIMITED the server drops requests
	// without another.
	quietPeriod = time.Second
	// maxPosted bounds the small frames that wait for a server that does not read.
	maxPosted = 1 << 18
)

// A round is the frames that one PING answers for. The server handles a
// socket's events in order, so their refusals come before its reply.
type round struct {
	id        int64
	weight    int64 // of the link's window
	unwatched bool  // it holds a frame whose sender does not wait
	done      chan struct{}
	err       error // read it after done
}

func (r *round) wait(ctx context.Context) error {
	select {
	case <-r.done:
		return r.err
	default:
	}
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// An outbox is what a socket has yet to write or to hear back about. Frames
// leave at once, but only one PING is out at a time, so all who come while it
// is share the next.
type outbox struct {
	mu         sync.Mutex
	frames     [][]byte
	asked      *round // its PING is out
	gathering  *round // its PING is yet to be sent
	rounds     int64
	limit      error // the last RATE_LIMITED
	quietUntil time.Time
	leaving    bool
	closed     error
}

// submit sends frames as part of a round, which takes over weight. After an
// error, nothing was sent.
func (s *socket) submit(weight int64, unwatched bool, frames ...[]byte) (*round, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed != nil {
		return nil, s.closed
	}
	if len(frames) > 0 && s.limit != nil && time.Now().Before(s.quietUntil) {
		return nil, fmt.Errorf("%w: %w", messaging.ErrBlocked, s.limit)
	}
	if s.gathering == nil {
		s.rounds++
		s.gathering = &round{id: s.rounds, done: make(chan struct{})}
	}
	r := s.gathering
	r.weight += weight
	r.unwatched = r.unwatched || unwatched
	s.frames = append(s.frames, frames...)
	ring(s.wake)
	return r, nil
}

// ask sends frames, if any, and waits until the server has handled them and
// all that came before.
func (s *socket) ask(ctx context.Context, frames ...[]byte) error {
	r, err := s.submit(0, false, frames...)
	if err != nil {
		return err
	}
	return r.wait(ctx)
}

// post sends a frame that needs no answer.
func (s *socket) post(frame []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.frames) == maxPosted {
		s.end(errors.New("the server has stopped reading"))
	} else if s.closed == nil {
		s.frames = append(s.frames, frame)
		ring(s.wake)
	}
}

func (s *socket) pong() {
	s.pongDue.Store(true)
	ring(s.wake)
}

// sayGoodbye ends the socket once its frames are written.
func (s *socket) sayGoodbye() {
	s.adopted.Store(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaving = true
	ring(s.wake)
}

func (s *socket) writeLoop() error {
	for {
		select {
		case <-s.wake:
		case <-s.life.Done():
			return nil
		}
		frames, leaving := s.takeFrames()
		if err := s.writeFrames(frames); err != nil {
			return err
		}
		if leaving {
			_ = s.write(context.Background(), []byte{sio.Message, byte(sio.Disconnect)})
			_ = s.ws.Close(websocket.StatusNormalClosure, "") // a server that hangs up first has heard too
			return errLeft
		}
	}
}

func (s *socket) takeFrames() (frames [][]byte, leaving bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	frames, s.frames = s.frames, nil
	if s.asked == nil && s.gathering != nil {
		s.asked, s.gathering = s.gathering, nil
		frames = append(frames, sio.AppendEvent(nil, s.asked.id, "PING", []byte("{}")))
	}
	return frames, s.leaving
}

// writeFrames lets a pong overtake frames, which may take long to write.
func (s *socket) writeFrames(frames [][]byte) error {
	for i := 0; ; i++ {
		if s.pongDue.Swap(false) {
			if err := s.write(context.Background(), []byte{sio.Pong}); err != nil {
				return err
			}
		}
		if i == len(frames) {
			return nil
		}
		if err := s.write(context.Background(), frames[i]); err != nil {
			return err
		}
	}
}

func (s *socket) answered(id int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.asked != nil && s.asked.id == id {
		s.finish(&s.asked, nil)
		ring(s.wake)
	}
}

// refused blames the oldest round, since a refusal names no request.
func (s *socket) refused(refusal error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := cmp.Or(s.asked, s.gathering)
	switch {
	case errors.Is(refusal, errRateLimited):
		// More may be dropped in silence, a PING among them.
		s.limit, s.quietUntil = refusal, time.Now().Add(quietPeriod)
		s.link.listener.Warn(refusal)
		s.finish(&s.asked, refusal)
		s.finish(&s.gathering, refusal)
	case r == nil:
		s.link.listener.Warn(refusal)
	case r.err == nil:
		if r.err = refusal; r.unwatched {
			s.link.listener.Warn(fmt.Errorf("a message published with NoConfirm: %w", refusal))
		}
	}
}

// shut fails the rounds of a socket that has ended.
func (s *socket) shut(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed, s.frames = cause, nil; s.link.life.Err() != nil {
		s.closed = driver.ErrLinkDown
	}
	s.finish(&s.asked, s.closed)
	s.finish(&s.gathering, s.closed)
}

// finish ends the round in slot, if any, with its refusal or else with err.
func (s *socket) finish(slot **round, err error) {
	if r := *slot; r != nil {
		*slot, r.err = nil, cmp.Or(r.err, err)
		s.link.window.Release(r.weight)
		close(r.done)
	}
}
