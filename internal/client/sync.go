package client

import (
	"maps"
	"slices"
	"sync"
)

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// A bell wakes one waiter, now or when it next waits. Make it with room for one.
type bell chan struct{}

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// A signal wakes all who wait for some state to change. They take next before
// they read the state.
type signal struct {
	mu      sync.Mutex
	pending chan struct{}
}

func (s *signal) next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending == nil {
		s.pending = make(chan struct{})
	}
	return s.pending
}

func (s *signal) broadcast() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending != nil {
		close(s.pending)
		s.pending = nil
	}
}

// A set is safe for concurrent use.
type set[T comparable] struct {
	mu      sync.Mutex
	members map[T]struct{}
}

// add reports whether v is new.
func (s *set[T]) add(v T) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members == nil {
		s.members = map[T]struct{}{}
	}
	_, had := s.members[v]
	s.members[v] = struct{}{}
	return !had
}

func (s *set[T]) remove(v T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.members, v)
}

func (s *set[T]) list() []T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.members))
}
