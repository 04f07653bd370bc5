package server

import (
	"sync"
	"time"

	"github.com/ferrymq/ferry/internal/broker"
)

// An extIntake is the streams of a client that a shutdown cancels.
type extIntake struct {
	mu      sync.Mutex
	streams map[*broker.Stream]struct{}
	stopped bool
}

func (in *extIntake) add(s *broker.Stream) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.stopped {
		s.Cancel()
		return
	}
	if in.streams == nil {
		in.streams = make(map[*broker.Stream]struct{})
	}
	in.streams[s] = struct{}{}
}

func (in *extIntake) remove(s *broker.Stream) {
	in.mu.Lock()
	defer in.mu.Unlock()
	delete(in.streams, s)
}

func (in *extIntake) stop() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.stopped = true
	for s := range in.streams {
		s.Cancel()
	}
}

// drain stops deliveries and waits for the client to settle what it has, while
// its handlers can still publish. It leaves part of the server's time for the
// last confirmations.
func (c *extClient) drain() {
	c.intake.stop()
	patience, poll := time.After(c.server.cfg.DrainTimeout*4/5), time.Tick(10*time.Millisecond)
	for !c.feeds.idle() || c.unsettled.Load() > 0 {
		select {
		case <-poll:
		case <-patience:
			return
		case <-c.conn.Done():
			return
		case <-c.session.Done():
			return
		}
	}
}
