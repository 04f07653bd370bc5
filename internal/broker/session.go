package broker

import (
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// ErrReplaced ends a session whose client has connected again.
var ErrReplaced = errors.New("the client connected again")

// A Session is one client's link. When it ends so do its streams, claims,
// watches and exclusive queues, and its methods fail with driver.ErrLinkDown.
type Session struct {
	b        *Broker
	token    string
	listener driver.LinkListener
	done     chan struct{}
	err      error // set before done is closed

	bytes     int // that its streams hold
	streams   map[*Stream]struct{}
	exclusive map[*queue]struct{}
	claims    map[*claim]struct{}
	watches   map[*watch]struct{}
}

type deaf struct{}

func (deaf) Blocked(string) {}
func (deaf) Warn(error)     {}

// Connect starts a session; l may be nil. A token that is not empty stands for
// the client: a session that has the same one is dropped, which frees its
// names, queues and messages.
func (b *Broker) Connect(token string, l driver.LinkListener) *Session {
	if l == nil {
		l = deaf{}
	}
	s := &Session{
		b: b, token: token, listener: l, done: make(chan struct{}),
		streams: map[*Stream]struct{}{}, exclusive: map[*queue]struct{}{},
		claims: map[*claim]struct{}{}, watches: map[*watch]struct{}{},
	}
	b.mu.Lock()
	defer b.unlock()
	if b.closed {
		s.end(ErrClosed, false)
		return s
	}
	if token != "" {
		if ghost := b.byToken[token]; ghost != nil {
			ghost.end(ErrReplaced, true)
		}
		b.byToken[token] = s
	}
	b.sessions[s] = struct{}{}
	if b.blocked != "" {
		l.Blocked(b.blocked)
	}
	return s
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err says why the session ended, or is nil while it lives.
func (s *Session) Err() error {
	select {
	case <-s.done:
		return s.err
	default:
		return nil
	}
}

// Close ends the session with a clean hand-back of its messages.
func (s *Session) Close() {
	s.b.mu.Lock()
	defer s.b.unlock()
	s.end(messaging.ErrClosed, false)
}

// Drop ends a session whose client was lost, perhaps to one of its messages.
func (s *Session) Drop(cause error) {
	if cause == nil {
		cause = driver.ErrLinkDown
	}
	s.b.mu.Lock()
	defer s.b.unlock()
	s.end(cause, true)
}

func (s *Session) end(cause error, lost bool) {
	if s.err != nil {
		return
	}
	s.err = cause
	close(s.done)
	delete(s.b.sessions, s)
	delete(s.b.byToken, s.token)
	for w := range s.watches {
		s.unwatch(w)
	}
	for st := range s.streams {
		st.end(lost)
	}
	for q := range s.exclusive {
		q.delete()
	}
	for c := range s.claims {
		s.release(c)
	}
}

func (s *Session) usable() error {
	if s.err != nil {
		// The cause is not wrapped: ErrLinkDown alone tells a client to try again.
		return fmt.Errorf("%w: %s", driver.ErrLinkDown, s.err.Error())
	}
	return nil
}

// lock takes the Broker's lock, unless the session has ended.
func (s *Session) lock() error {
	s.b.mu.Lock()
	err := s.usable()
	if err != nil {
		s.b.mu.Unlock()
	}
	return err
}

// queue finds a queue that the session may use.
func (s *Session) queue(name string) (*queue, error) {
	q := s.b.queues[name]
	if q == nil {
		return nil, noQueue(name)
	}
	if q.owner != nil && q.owner != s {
		return nil, fmt.Errorf("%w: queue %q is exclusive to another connection", messaging.ErrNameTaken, name)
	}
	return q, nil
}

// lockQueue is lock and queue, and brings the queue up to date. It holds the
// lock only if it succeeds.
func (s *Session) lockQueue(name string) (*queue, error) {
	if err := s.lock(); err != nil {
		return nil, err
	}
	q, err := s.queue(name)
	if err != nil {
		s.b.mu.Unlock()
		return nil, err
	}
	for _, st := range q.consumers {
		st.collectAcks()
	}
	q.deliver()
	return q, nil
}
