package server

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// An extHandle is a stream, a claim or a watch, which the client knows by the
// ID of the request that made it.
type extHandle interface{ release() }

// An extOperation is how one type of request is served.
type extOperation struct {
	// run carries it out. An ext.ErrProtocol ends the connection, and any other
	// error is the answer.
	run func(*extClient, ext.Frame) (result ext.Body, err error)
	// after, if set, holds the answer back until the change is on disk.
	after func(*broker.Broker, func(error))
	// scans marks one that may take long, so that other frames go on meanwhile.
	scans bool
}

var extOperations = map[ext.Type]extOperation{
	ext.TypeFlush:       {run: (*extClient).flush, after: (*broker.Broker).AfterSync},
	ext.TypeDeclare:     {run: (*extClient).declare, after: (*broker.Broker).AfterDefined},
	ext.TypeConsume:     {run: (*extClient).consume, after: (*broker.Broker).AfterDefined},
	ext.TypeCancel:      {run: (*extClient).cancel},
	ext.TypeRelease:     {run: (*extClient).release, after: (*broker.Broker).AfterSync},
	ext.TypeRemove:      {run: (*extClient).remove, after: (*broker.Broker).AfterSync},
	ext.TypeClaim:       {run: (*extClient).claim},
	ext.TypeWatch:       {run: (*extClient).watch},
	ext.TypeInspect:     {run: (*extClient).inspect},
	ext.TypeGet:         {run: (*extClient).get},
	ext.TypeDeadLetters: {run: (*extClient).deadLetters, scans: true},
	ext.TypeReplay:      {run: (*extClient).replay, after: (*broker.Broker).AfterSync, scans: true},
	ext.TypeDiscard:     {run: (*extClient).discard, after: (*broker.Broker).AfterSync, scans: true},
	ext.TypePurge:       {run: (*extClient).purge, after: (*broker.Broker).AfterSync},
	ext.TypeDeleteQueue: {run: (*extClient).deleteQueue, after: (*broker.Broker).AfterSync},
	ext.TypeGoodbye:     {run: (*extClient).goodbye, after: (*broker.Broker).AfterSync},
}

// handle carries out one frame. Frames take effect in the order that they came,
// scans aside, though their answers may leave in another.
func (c *extClient) handle(f ext.Frame) error {
	switch {
	case c.dismissed():
		return nil
	case f.Type == ext.TypeSettle:
		return c.settle(f)
	case f.Type == ext.TypeCredit:
		return c.credit(f)
	case f.Type == ext.TypePublish:
		return c.publish(f)
	}
	op, known := extOperations[f.Type]
	if !known || f.ID == 0 && f.Type != ext.TypeRelease || c.handles[f.ID] != nil {
		return f.Unexpected()
	}
	if err := c.owe(1); err != nil {
		return err
	}
	if !op.scans {
		c.perform(f, op)
		return nil
	}
	f.Body = append([]byte(nil), f.Body...)
	c.scans.Go(func() error {
		c.perform(f, op)
		return nil
	})
	return nil
}

// owe waits until the client may be owed an answer about count more requests or
// records. Release them from c.unanswered once it is sent.
func (c *extClient) owe(count int64) error {
	if err := c.conn.WaitForRoom(); err != nil {
		return err
	}
	return c.unanswered.Acquire(c.conn.Context(), count)
}

func (c *extClient) perform(f ext.Frame, op extOperation) {
	id := f.ID
	result, err := op.run(c, f)
	switch {
	case errors.Is(err, ext.ErrProtocol):
		c.conn.Close(err)
	case id == 0: // it asked for no answer
	case errors.Is(err, driver.ErrLinkDown): // the link's end will tell the client to try again
	case err != nil:
		c.conn.Send(ext.TypeFailure, id, ext.NewError(err))
	case op.after == nil:
		c.conn.Send(ext.TypeResult, id, result)
	default:
		op.after(c.grant.realm.broker, func(err error) {
			// The change holds, and is written when the disk allows. Failing it
			// would keep out the consumers that can free the space.
			if err != nil {
				c.Warn(fmt.Errorf("%w: a change is made but not yet on disk: %w", messaging.ErrBlocked, err))
			}
			c.conn.Send(ext.TypeResult, id, result)
			c.unanswered.Release(1)
		})
		return
	}
	c.unanswered.Release(1)
}

// live returns nil if the session has had every frame so far.
func (c *extClient) live() error {
	if c.dismissed() {
		return driver.ErrLinkDown
	}
	return nil
}

func (c *extClient) flush(f ext.Frame) (ext.Body, error) {
	return nil, cmp.Or(f.Decode(nil), c.live())
}

func (c *extClient) goodbye(f ext.Frame) (ext.Body, error) {
	if err := cmp.Or(f.Decode(nil), c.live()); err != nil {
		return nil, err
	}
	c.session.Close()
	return nil, nil
}

func (c *extClient) declare(f ext.Frame) (ext.Body, error) {
	var queues ext.Queues
	if err := f.Decode(&queues); err != nil {
		return nil, err
	}
	t := messaging.Topology{Queues: queues}
	if err := cmp.Or(c.permitDeclare(queues), validate.Topology(t), queues.CheckSizes()); err != nil {
		return nil, err
	}
	generated, err := c.session.Declare(t)
	return new(ext.Text(generated)), err
}

// release ignores a handle that it does not know: the request for it may have
// failed while the Release was on its way.
func (c *extClient) release(f ext.Frame) (ext.Body, error) {
	var id ext.Number
	if err := f.Decode(&id); err != nil {
		return nil, err
	}
	if h := c.handles[uint64(id)]; h != nil {
		delete(c.handles, uint64(id))
		h.release()
	}
	return nil, c.live()
}

// roomForSubscription refuses a stream or a watch past the connection's limit.
func (c *extClient) roomForSubscription() error {
	if limit := c.server.limits.MaxSubscriptions; len(c.handles)-len(c.names) >= limit {
		c.server.refused(reasonSubscriptions)
		return validate.Errorf("this connection has the server's limit of %d subscriptions, watches and unsettled Gets; close some, or raise limits.max_subscriptions", limit)
	}
	return nil
}
