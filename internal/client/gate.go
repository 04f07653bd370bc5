package client

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/ferrymq/ferry/messaging"
)

// A gate counts the calls under way, and refuses new ones once it is shut.
type gate struct {
	calls   atomic.Int64 // with gateShut added once it is shut
	emptied sync.Once
	empty   chan struct{}
}

const gateShut = 1 << 62

func newGate() *gate { return &gate{empty: make(chan struct{})} }

// enter reports whether the call may go on, and then it must leave.
func (g *gate) enter() bool {
	if g.calls.Add(1) < gateShut {
		return true
	}
	g.leave()
	return false
}

func (g *gate) leave() { g.add(-1) }

// shut returns a channel that is closed when the last call has left. It is
// called once.
func (g *gate) shut() <-chan struct{} {
	g.add(gateShut)
	return g.empty
}

func (g *gate) add(n int64) {
	if g.calls.Add(n) == gateShut {
		g.emptied.Do(func() { close(g.empty) })
	}
}

// A scope is a gate that also interrupts its calls when it is shut.
type scope struct {
	gate      *gate
	open      context.Context
	interrupt context.CancelFunc
}

func newScope() *scope {
	s := &scope{gate: newGate()}
	s.open, s.interrupt = context.WithCancel(context.Background())
	return s
}

// run calls f with a context that has a deadline and ends with the scope.
func (s *scope) run(ctx context.Context, f func(context.Context) error) error {
	if !s.gate.enter() {
		return messaging.ErrClosed
	}
	defer s.gate.leave()
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := withDefaultTimeout(ctx, defaultTimeout)
	defer cancel()
	defer context.AfterFunc(s.open, cancel)()
	err := f(ctx)
	if err != nil && s.open.Err() != nil {
		return because(messaging.ErrClosed, err)
	}
	return err
}

// shut interrupts the calls under way and waits for them.
func (s *scope) shut() {
	empty := s.gate.shut()
	s.interrupt()
	<-empty
}
