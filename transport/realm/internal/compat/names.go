package compat

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

type registration struct {
	Name string `json:"name"`
}

func (l *link) Claim(ctx context.Context, role messaging.Role, name string) (func(context.Context) error, error) {
	if name == sio.Anonymous || name == sio.AnyProducer {
		return nil, fmt.Errorf("%w: the name %q has a meaning of its own to tyo-mq; choose another", messaging.ErrInvalid, name)
	}
	if role == messaging.RoleProducer {
		announcement := event("PRODUCER", registration{name})
		s, err := l.register(ctx, announcement, announcer(announcement))
		if err != nil {
			return nil, err
		}
		s.adopt()
		return s.leave, nil
	}
	seat, err := l.occupy(ctx, name, nil)
	if err != nil {
		return nil, err
	}
	seat.adopt()
	return seat.vacate, nil
}

// register opens a socket whose first request must succeed.
func (l *link) register(ctx context.Context, request []byte, handle handler) (*socket, error) {
	s, err := l.open(ctx, handle)
	if err != nil {
		return nil, err
	}
	if err := s.ask(ctx, request); err != nil {
		s.discard()
		return nil, l.blame(ctx, err)
	}
	return s, nil
}

// A seat is a socket that holds a consumer's name.
type seat struct {
	*socket
	name string
}

// occupy takes a consumer's name. While its holder may be a socket that this
// connector lost, it waits for the server to notice.
func (l *link) occupy(ctx context.Context, name string, handle handler) (seat, error) {
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		mayBeOurs := l.lost.lingers(name)
		s, err := l.register(ctx, event("CONSUMER", registration{name}), handle)
		switch {
		case err == nil:
			l.lost.forget(name)
			return seat{s, name}, nil
		case !errors.Is(err, messaging.ErrNameTaken):
			if l.life.Err() != nil || ctx.Err() != nil { // the server may have granted it
				l.lost.add(name, l.publishing)
			}
			return seat{}, err
		case !mayBeOurs:
			l.lost.forget(name)
			return seat{}, err
		}
		select {
		case <-time.After(pause):
		case <-l.life.Done():
		case <-ctx.Done():
			return seat{}, fmt.Errorf("%w while the server still counts the last connection as live", ctx.Err())
		}
	}
}

// vacate frees the name. Ferry calls it on a lost link too.
func (s seat) vacate(ctx context.Context) error {
	err := s.leave(ctx)
	if err != nil {
		s.link.lost.add(s.name, s.socket)
	}
	return err
}

// lostNames are the consumers' names whose sockets went without a goodbye,
// each with the time by which the server will have noticed.
type lostNames struct {
	mu     sync.Mutex
	freeBy map[string]time.Time
}

func (n *lostNames) add(name string, s *socket) {
	const slack, memory = 2 * time.Second, 24 * time.Hour
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.freeBy == nil {
		n.freeBy = map[string]time.Time{}
	}
	now := time.Now()
	maps.DeleteFunc(n.freeBy, func(_ string, t time.Time) bool { return now.Sub(t) > memory })
	n.freeBy[name] = now.Add(s.pingInterval + s.pingTimeout + slack)
}

func (n *lostNames) forget(name string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.freeBy, name)
}

func (n *lostNames) lingers(name string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return time.Now().Before(n.freeBy[name])
}

func (n *lostNames) beginningWith(prefix string) []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(n.freeBy)), func(name string) bool { return !strings.HasPrefix(name, prefix) })
}
