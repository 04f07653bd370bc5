package client

import (
	"context"
	"fmt"
	"sync"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
)

// A watch passes a name's changes to the application on a goroutine of its
// own. States alternate, so a count of the changes is their whole backlog.
type watch struct {
	conn     *connection
	resource *resource
	news     bell
	stopping sync.Once
	stopped  chan struct{}
	finished chan struct{}

	mu      sync.Mutex
	known   bool
	online  bool // the latest state
	pending int  // changes that the application has yet to hear
}

func (c *connection) Watch(ctx context.Context, role messaging.Role, name string, f func(online bool)) (func(), error) {
	w := &watch{conn: c, news: make(bell, 1), stopped: make(chan struct{}), finished: make(chan struct{})}
	w.resource = &resource{label: fmt.Sprintf("watch on %v %q", role, name)}
	w.resource.failed = w.resource.reportFailure
	w.resource.setUp = func(ctx context.Context, h *hold) error {
		stop, err := h.link.Watch(ctx, role, name, w.observe)
		h.undo = func(context.Context) error {
			stop()
			return nil
		}
		return err
	}
	err := c.calls.run(ctx, func(ctx context.Context) error {
		if role != messaging.RoleProducer && role != messaging.RoleConsumer {
			return validate.Errorf("%v is neither RoleProducer nor RoleConsumer", role)
		}
		if f == nil {
			return validate.Errorf("the function is nil")
		}
		if err := validate.RequiredName("the name", name); err != nil {
			return err
		}
		if err := c.keep(ctx, w.resource); err != nil {
			return err
		}
		c.dependents.add(w)
		go w.notify(f)
		return nil
	})
	if err != nil {
		return nil, failure("watch", name, err)
	}
	return w.stop, nil
}

func (w *watch) observe(online bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.known || online != w.online {
		w.known, w.online = true, online
		w.pending++
		w.news.ring()
	}
}

func (w *watch) nextChange() (online, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pending == 0 {
		return false, false
	}
	w.pending--
	return w.online == (w.pending%2 == 0), true
}

func (w *watch) notify(f func(online bool)) {
	defer close(w.finished)
	defer w.conn.dependents.remove(w)
	for !isClosed(w.stopped) {
		if online, ok := w.nextChange(); ok {
			f(online)
			continue
		}
		select {
		case <-w.news:
		case <-w.stopped:
		}
	}
}

// stop does not wait for the application's function, which may be its caller.
func (w *watch) stop() {
	w.stopping.Do(func() {
		close(w.stopped)
		_ = w.resource.stop().release(context.Background()) // undoing a watch cannot block or fail
	})
}

func (w *watch) close(context.Context) error {
	w.stop()
	awaitCallback(w.finished)
	return nil
}
