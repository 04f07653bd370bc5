package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// An rpc sends each call as a mandatory message, and reads the answers from a
// queue that lasts as long as the link.
type rpc struct {
	conn     *connection
	cfg      messaging.RPCConfig
	wrapped  messaging.CallFunc
	name     *claim
	resource *resource
	shutdown *shutdown
	open     context.Context
	shut     context.CancelFunc

	mu      sync.Mutex
	replies *replyQueue // the newest, which may have ended
}

// A replyQueue matches one stream's answers to the calls that wait for them.
type replyQueue struct {
	stream driver.Stream
	name   string

	mu    sync.Mutex
	calls map[string]*call // nil once the queue has ended
}

type call struct {
	batch   driver.Batch
	request [1]driver.Outbound
	done    chan struct{}
	reply   messaging.Message
	err     error
}

var errReplyLost = fmt.Errorf("%w: the reply queue was lost before the answer came; the handler may have run", messaging.ErrUnconfirmed)

func (c *connection) RPC(ctx context.Context, cfg messaging.RPCConfig) (messaging.RPC, error) {
	r := &rpc{conn: c, cfg: cfg}
	r.cfg.Timeout = cmp.Or(cfg.Timeout, defaultTimeout)
	r.resource = &resource{label: "an RPC client's reply queue", setUp: r.consume}
	r.resource.failed = r.resource.reportFailure
	r.wrapped, _ = wrap(c, messaging.Endpoint{Name: cfg.Name}, messaging.CallFunc(r.call),
		func(m messaging.Middleware) func(messaging.Endpoint, messaging.CallFunc) messaging.CallFunc {
			return m.Call
		})
	err := c.calls.run(ctx, func(ctx context.Context) (err error) {
		if err := cmp.Or(validate.Name("Name", cfg.Name), validate.Duration("Timeout", cfg.Timeout)); err != nil {
			return err
		}
		if err := c.keep(ctx, r.resource); err != nil {
			return err
		}
		if r.name, err = c.claim(ctx, messaging.RoleProducer, cfg.Name); err != nil {
			_ = r.resource.stop().release(ctx) // the claim's error says more
			return err
		}
		r.shutdown = newShutdown(c.shutdown.cleanup)
		r.open, r.shut = context.WithCancel(context.Background())
		c.dependents.add(r)
		return nil
	})
	if err != nil {
		return nil, failure("RPC client", cfg.Name, err)
	}
	return r, nil
}

// consume opens the reply queue on one link.
func (r *rpc) consume(ctx context.Context, h *hold) error {
	arrivals := make(bell, 1)
	stream, err := h.link.Consume(ctx, driver.Source{Kind: driver.Replies, Prefetch: maxPrefetch}, streamListener{h, arrivals})
	if err != nil {
		return err
	}
	q := &replyQueue{stream: stream, name: stream.Queue(), calls: map[string]*call{}}
	stop := make(chan struct{})
	var reading sync.WaitGroup
	reading.Go(func() { q.read(arrivals, stop) })
	h.undo = func(ctx context.Context) error {
		close(stop)
		reading.Wait()
		return stream.Close(ctx)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replies = q
	return nil
}

// read hands out answers until stop, then ends the calls that are left.
func (q *replyQueue) read(arrivals bell, stop <-chan struct{}) {
	in := new(driver.Inbound)
	for stopped := false; ; {
		for ; q.stream.Next(in); *in = (driver.Inbound{}) {
			c := q.take(in.CorrelationID)
			if c == nil {
				continue // its caller has given up
			}
			if in.Failure != nil {
				c.err = in.Failure
			} else {
				c.reply = in.Message
				c.reply.Queue = ""
			}
			close(c.done)
		}
		if stopped {
			break
		}
		select {
		case <-arrivals:
		case <-stop:
			stopped = true
		}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, c := range q.calls {
		c.err = errReplyLost
		close(c.done)
	}
	q.calls = nil
}

// expect reports whether the queue is still there to answer c.
func (q *replyQueue) expect(id string, c *call) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.calls != nil {
		q.calls[id] = c
	}
	return q.calls != nil
}

func (q *replyQueue) take(id string) *call {
	q.mu.Lock()
	defer q.mu.Unlock()
	c := q.calls[id]
	delete(q.calls, id)
	return c
}

func (r *rpc) Call(ctx context.Context, req messaging.Message) (messaging.Message, error) {
	identify(&req)
	return r.wrapped(ctx, req)
}

func (r *rpc) call(ctx context.Context, req messaging.Message) (messaging.Message, error) {
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.cfg.Timeout)
		defer cancel()
	}
	out := driver.Outbound{Message: req, Envelope: driver.Envelope{Call: true}}
	out.ReplyTo, out.CorrelationID = "", newID()
	if err := r.conn.prepare(&out); err != nil {
		return messaging.Message{}, failure("call", addressOf(&req), err)
	}
	deadline, _ := ctx.Deadline()
	if latest := time.Now().Add(validate.MaxDuration); deadline.After(latest) {
		deadline = latest
	}
	if out.Expires.IsZero() || deadline.Before(out.Expires) {
		out.Expires = deadline
	}
	for pause := (backoff{next: 5 * time.Millisecond, limit: time.Second}); ; pause.wait(ctx, r.open.Done()) {
		reply, err := r.attempt(ctx, &out)
		unsent := errors.Is(err, driver.ErrLinkDown) || errors.Is(err, messaging.ErrBlocked)
		switch {
		case err == nil:
			return reply, nil
		case r.open.Err() != nil:
			err = because(messaging.ErrClosed, err)
		case ctx.Err() == nil && unsent && !errors.Is(err, messaging.ErrUnconfirmed):
			continue
		}
		return messaging.Message{}, failure("call", addressOf(&req), err)
	}
}

// attempt sends the request once and waits for its answer.
func (r *rpc) attempt(ctx context.Context, out *driver.Outbound) (messaging.Message, error) {
	if err := cmp.Or(ctx.Err(), closedIfEnded(r.open)); err != nil {
		return messaging.Message{}, because(err, r.conn.unwritable(r.conn.link.Load()))
	}
	l, err := r.conn.awaitLink(ctx, r.open, r.conn.unwritable)
	if err == nil {
		err = r.resource.await(ctx, l)
	}
	if err != nil {
		return messaging.Message{}, err
	}
	r.mu.Lock()
	q := r.replies
	r.mu.Unlock()

	c := &call{request: [1]driver.Outbound{*out}, done: make(chan struct{})}
	c.request[0].ReplyTo = q.name
	c.batch = driver.Batch{Messages: c.request[:], From: r.cfg.Name, Mandatory: true}
	if !q.expect(out.CorrelationID, c) {
		return messaging.Message{}, driver.ErrLinkDown
	}
	if err = l.Send(ctx, &c.batch); err == nil {
		err = await(ctx, c.done)
	}
	if err == nil || isClosed(c.done) && !errors.Is(c.err, errReplyLost) {
		return c.reply, c.err
	}
	q.take(out.CorrelationID)
	if err = errorsByPosition(err, 1)[0]; ctx.Err() != nil {
		err = blamingBlockage(l, err)
	}
	return messaging.Message{}, err
}

func closedIfEnded(ctx context.Context) error {
	if ctx.Err() != nil {
		return messaging.ErrClosed
	}
	return nil
}

func (r *rpc) Close(ctx context.Context) error {
	return closeFor(ctx, "close RPC client", r.cfg.Name, r.close)
}

func (r *rpc) close(ctx context.Context) error {
	return r.shutdown.run(ctx, false, func(_, cleanup context.Context) error {
		defer r.conn.dependents.remove(r)
		r.shut()
		return errors.Join(r.resource.stop().release(cleanup), r.name.release(cleanup))
	})
}
