package client

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ferrymq/ferry/messaging"
)

// A nameTable holds a connection's names, so that its publishers share one
// claim at the broker and its consumers cannot.
type nameTable struct {
	mu     sync.Mutex
	claims map[claimKey]*claim
}

type claimKey struct {
	role messaging.Role
	name string
}

type claim struct {
	claimKey
	table *nameTable
	users int // holders and those about to be; guarded by table.mu

	turn     chan struct{} // a lock on the rest, held across calls to the broker
	holders  int
	resource *resource
}

// claim holds a name until release. The empty name gives a nil claim.
func (c *connection) claim(ctx context.Context, role messaging.Role, name string) (*claim, error) {
	if name == "" {
		return nil, nil // a nil claim is usable
	}
	cl := c.names.use(claimKey{role, name})
	err := cl.take(ctx, c)
	if err != nil {
		cl.unuse()
		return nil, err
	}
	return cl, nil
}

func (t *nameTable) use(key claimKey) *claim {
	t.mu.Lock()
	defer t.mu.Unlock()
	cl := t.claims[key]
	if cl == nil {
		if t.claims == nil {
			t.claims = map[claimKey]*claim{}
		}
		cl = &claim{claimKey: key, table: t, turn: make(chan struct{}, 1)}
		t.claims[key] = cl
	}
	cl.users++
	return cl
}

func (cl *claim) unuse() {
	cl.table.mu.Lock()
	defer cl.table.mu.Unlock()
	if cl.users--; cl.users == 0 {
		delete(cl.table.claims, cl.claimKey)
	}
}

func (cl *claim) take(ctx context.Context, c *connection) error {
	select {
	case cl.turn <- struct{}{}:
		defer func() { <-cl.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if cl.holders > 0 && cl.role == messaging.RoleConsumer {
		return fmt.Errorf("%w: this connection already has a consumer with this name", messaging.ErrNameTaken)
	}
	if cl.holders == 0 {
		r := &resource{label: fmt.Sprintf("%v name %q", cl.role, cl.name)}
		r.setUp = func(ctx context.Context, h *hold) (err error) {
			h.undo, err = h.link.Claim(ctx, cl.role, cl.name)
			return err
		}
		r.failed = func(err error, restoring bool) bool {
			return r.reportFailure(err, restoring) && !errors.Is(err, messaging.ErrNameTaken)
		}
		if err := c.keep(ctx, r); err != nil {
			return err
		}
		cl.resource = r
	}
	cl.holders++
	return nil
}

// release gives up the name if this was its last holder.
func (cl *claim) release(ctx context.Context) error {
	if cl == nil {
		return nil
	}
	defer cl.unuse()
	cl.turn <- struct{}{} // brief: nobody calls the broker while the name has a holder
	defer func() { <-cl.turn }()
	if cl.holders--; cl.holders > 0 {
		return nil
	}
	return cl.resource.stop().release(ctx)
}

// upkeep returns the resource that keeps the name, which is nil for no name.
func (cl *claim) upkeep() *resource {
	if cl == nil {
		return nil
	}
	return cl.resource
}
