package client

import (
	"context"
	"maps"
	"slices"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func isEmpty(t messaging.Topology) bool {
	return len(t.Exchanges)+len(t.Queues)+len(t.Bindings) == 0
}

// acceptTopology checks t and returns a copy that the caller cannot change.
// Only a subscription's may have an unnamed queue.
func (c *connection) acceptTopology(t messaging.Topology, unnamedAllowed bool) (messaging.Topology, error) {
	if err := validate.Topology(t); err != nil {
		return t, err
	}
	if !unnamedAllowed && validate.HasUnnamedQueue(t) {
		return t, validate.Errorf("Queue.Name is empty; only a subscription's Topology can leave a queue for the broker to name")
	}
	if len(t.Exchanges)+len(t.Bindings) > 0 {
		if err := c.lacks(driver.Exchanges, "exchanges"); err != nil {
			return t, err
		}
	}
	t = messaging.Topology{Exchanges: slices.Clone(t.Exchanges), Queues: slices.Clone(t.Queues), Bindings: slices.Clone(t.Bindings)}
	for i := range t.Exchanges {
		t.Exchanges[i].Arguments = maps.Clone(t.Exchanges[i].Arguments)
		if t.Exchanges[i].Type == "" {
			t.Exchanges[i].Type = "direct"
		}
	}
	for i := range t.Queues {
		t.Queues[i].Arguments = maps.Clone(t.Queues[i].Arguments)
	}
	for i := range t.Bindings {
		t.Bindings[i].Arguments = maps.Clone(t.Bindings[i].Arguments)
	}
	return t, nil
}

// keepTopology declares t on every link. An empty one gives a nil resource.
func (c *connection) keepTopology(ctx context.Context, t messaging.Topology) (*resource, error) {
	if isEmpty(t) {
		return nil, nil // a nil resource can be stopped
	}
	r := &resource{label: "a publisher's topology"}
	r.failed = r.reportFailure
	r.setUp = func(ctx context.Context, h *hold) error {
		h.declared = t
		_, err := h.link.Declare(ctx, t)
		return err
	}
	return r, c.keep(ctx, r)
}

// redeclare brings back a deleted exchange, if one of the connection's
// topologies creates it, with all of their bindings on it. It reports whether
// it did.
func (c *connection) redeclare(ctx context.Context, l *link, exchange string) bool {
	var repair messaging.Topology
	c.mu.Lock()
	for r := range c.resources {
		if r.hold == nil {
			continue
		}
		for _, x := range r.hold.declared.Exchanges {
			if x.Name == exchange && !x.Passive {
				repair.Exchanges = []messaging.Exchange{x}
			}
		}
		for _, b := range r.hold.declared.Bindings {
			if b.Exchange == exchange || b.ToExchange == exchange {
				repair.Bindings = append(repair.Bindings, b)
			}
		}
	}
	c.mu.Unlock()
	if len(repair.Exchanges) == 0 {
		return false
	}
	_, err := l.Declare(ctx, repair)
	return err == nil
}

// naming returns t with the bindings of its unnamed queue leading to queue.
func naming(t messaging.Topology, queue string) messaging.Topology {
	t.Bindings = slices.Clone(t.Bindings)
	for i, b := range t.Bindings {
		if b.Queue == "" && b.ToExchange == "" {
			t.Bindings[i].Queue = queue
		}
	}
	return t
}
