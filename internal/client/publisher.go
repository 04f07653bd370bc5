package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const defaultPublishAttempts = 5

type publisher struct {
	sender
	wrapped  messaging.PublishFunc // nil with no middleware
	name     *claim
	topology *resource
	calls    *gate
	used     atomic.Bool
	shutdown *shutdown
}

func (c *connection) Publisher(ctx context.Context, cfg messaging.PublisherConfig) (messaging.Publisher, error) {
	var p *publisher
	err := c.calls.run(ctx, func(ctx context.Context) (err error) {
		p, err = c.newPublisher(ctx, cfg)
		return err
	})
	if err != nil {
		return nil, failure("publisher", cfg.Name, err)
	}
	return p, nil
}

func (c *connection) checkPublisher(cfg messaging.PublisherConfig) error {
	switch {
	case cfg.MaxAttempts < -1:
		return validate.Errorf("MaxAttempts is %d; use -1 for no limit", cfg.MaxAttempts)
	case cfg.Mandatory && cfg.NoConfirm:
		return validate.Errorf("Mandatory needs the broker's answer, which NoConfirm does not wait for; set only one")
	case cfg.Mandatory:
		return c.lacks(driver.Mandatory, "Mandatory")
	}
	return nil
}

func (c *connection) newPublisher(ctx context.Context, cfg messaging.PublisherConfig) (*publisher, error) {
	topology, err := c.acceptTopology(cfg.Topology, false)
	if err := cmp.Or(validate.Name("Name", cfg.Name), c.checkPublisher(cfg), err); err != nil {
		return nil, err
	}
	p := &publisher{calls: newGate()}
	if p.topology, err = c.keepTopology(ctx, topology); err != nil {
		return nil, err
	}
	if p.name, err = c.claim(ctx, messaging.RoleProducer, cfg.Name); err != nil {
		p.topology.stop()
		return nil, err
	}
	p.shutdown = newShutdown(c.shutdown.cleanup)
	p.sender = sender{
		conn: c, owner: p.shutdown.patience, op: "publish", from: cfg.Name,
		mandatory: cfg.Mandatory, maxAttempts: cmp.Or(cfg.MaxAttempts, defaultPublishAttempts),
	}
	if cfg.NoConfirm {
		p.mode = driver.NoConfirm
	}
	publish, wrapped := wrap(c, messaging.Endpoint{Name: cfg.Name}, messaging.PublishFunc(p.publish),
		func(m messaging.Middleware) func(messaging.Endpoint, messaging.PublishFunc) messaging.PublishFunc {
			return m.Publish
		})
	if wrapped {
		p.wrapped = publish
	}
	c.dependents.add(p)
	return p, nil
}

func (p *publisher) Publish(ctx context.Context, msgs ...messaging.Message) error {
	if !p.calls.enter() {
		return p.refuse(msgs, messaging.ErrClosed)
	}
	defer p.calls.leave()
	if len(msgs) == 0 {
		return nil
	}
	if !p.used.Load() {
		p.used.Store(true)
	}
	if p.wrapped == nil {
		return p.publish(ctx, msgs...)
	}
	msgs = slices.Clone(msgs)
	for i := range msgs {
		identify(&msgs[i])
	}
	return p.wrapped(ctx, msgs...)
}

func (p *publisher) publish(ctx context.Context, msgs ...messaging.Message) error {
	return p.send(ctx, msgs, nil)
}

func (p *publisher) Close(ctx context.Context) error {
	return closeFor(ctx, "close publisher", p.from, p.close)
}

func (p *publisher) close(ctx context.Context) error {
	return p.shutdown.run(ctx, false, func(patience, cleanup context.Context) error {
		defer p.conn.dependents.remove(p)
		var flushErr error
		drainErr := await(patience, p.calls.shut())
		if l := p.conn.link.Load(); p.mode == driver.NoConfirm && p.used.Load() {
			flushErr = l.unlessLost(l.Flush(cleanup))
		}
		p.topology.stop()
		return errors.Join(drainErr, flushErr, p.name.release(cleanup))
	})
}
