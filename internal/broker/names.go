package broker

import (
	"fmt"
	"slices"

	"github.com/ferrymq/ferry/messaging"
)

type nameKey struct {
	role messaging.Role
	name string
}

// A presence is a name that is held or watched.
type presence struct {
	holders int
	watches map[*watch]struct{}
}

type claim struct{ key nameKey }

type watch struct {
	key nameKey
	f   func(online bool)
}

func (b *Broker) presence(key nameKey) *presence {
	if b.names[key] == nil {
		b.names[key] = &presence{watches: map[*watch]struct{}{}}
	}
	return b.names[key]
}

func (b *Broker) prune(key nameKey) {
	if p := b.names[key]; p.holders == 0 && len(p.watches) == 0 {
		delete(b.names, key)
	}
}

func (p *presence) announce() {
	for w := range p.watches {
		w.f(p.holders > 0)
	}
}

// Claim holds a name until release is called or the session ends. A consumer's
// name that is held already is a messaging.ErrNameTaken.
func (s *Session) Claim(role messaging.Role, name string) (release func(), err error) {
	if err := s.lock(); err != nil {
		return nil, err
	}
	defer s.b.unlock()
	c := &claim{nameKey{role, name}}
	p := s.b.presence(c.key)
	if role == messaging.RoleConsumer && p.holders > 0 {
		return nil, fmt.Errorf("%w: another consumer is called %q; replicas share a Group or a Queue and have no Name", messaging.ErrNameTaken, name)
	}
	s.claims[c] = struct{}{}
	if p.holders++; p.holders == 1 {
		p.announce()
	}
	return func() {
		s.b.mu.Lock()
		defer s.b.unlock()
		s.release(c)
	}, nil
}

func (s *Session) release(c *claim) {
	if _, held := s.claims[c]; !held {
		return
	}
	delete(s.claims, c)
	p := s.b.names[c.key]
	if p.holders--; p.holders == 0 {
		p.announce()
	}
	s.b.prune(c.key)
}

// Watch calls f, under the Broker's lock, with a name's present state and then
// with each change, until stop is called or the session ends.
func (s *Session) Watch(role messaging.Role, name string, f func(online bool)) (stop func(), err error) {
	if err := s.lock(); err != nil {
		return nil, err
	}
	defer s.b.unlock()
	w := &watch{nameKey{role, name}, f}
	p := s.b.presence(w.key)
	p.watches[w], s.watches[w] = struct{}{}, struct{}{}
	f(p.holders > 0)
	return func() {
		s.b.mu.Lock()
		defer s.b.unlock()
		s.unwatch(w)
	}, nil
}

func (s *Session) unwatch(w *watch) {
	if _, watching := s.watches[w]; watching {
		delete(s.watches, w)
		delete(s.b.names[w.key].watches, w)
		s.b.prune(w.key)
	}
}

// Names lists, in order, the names that are held in a role.
func (b *Broker) Names(role messaging.Role) []string {
	var names []string
	b.mu.Lock()
	for key, p := range b.names {
		if key.role == role && p.holders > 0 {
			names = append(names, key.name)
		}
	}
	b.mu.Unlock()
	slices.Sort(names)
	return names
}
