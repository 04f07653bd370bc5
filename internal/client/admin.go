package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

type admin struct{ conn *connection }

// An adminCall is one of a driver's Admin methods, with its arguments.
type adminCall func(ctx context.Context, l *link, a driver.Admin) error

// do runs a call about a named queue or exchange, again if the link drops.
func (a admin) do(ctx context.Context, op, name string, call adminCall) error {
	return failure(op, name, a.conn.calls.run(ctx, func(ctx context.Context) error {
		if err := validate.RequiredName("the name", name); err != nil {
			return err
		}
		return a.conn.withLink(ctx, func(l *link) error {
			broker, ok := l.Link.(driver.Admin)
			if !ok {
				return a.conn.unsupported("administration")
			}
			return call(ctx, l, broker)
		})
	}))
}

// count runs a call that removes messages. It is not repeated, since a second
// run could take messages that came after the first.
func (a admin) count(ctx context.Context, op, queue string, call func(context.Context, driver.Admin) (int, error)) (n int, err error) {
	var callErr error
	err = a.do(ctx, op, queue, func(ctx context.Context, l *link, broker driver.Admin) error {
		if n, callErr = call(ctx, broker); callErr != nil && l.lost() {
			callErr = fmt.Errorf("%w: it may be partly done: %w", messaging.ErrUnconfirmed, callErr)
		}
		return nil
	})
	return n, errors.Join(err, failure(op, queue, callErr))
}

func (a admin) Declare(ctx context.Context, t messaging.Topology) error {
	return failure("declare", "", a.conn.calls.run(ctx, func(ctx context.Context) error {
		t, err := a.conn.acceptTopology(t, false)
		if err != nil || isEmpty(t) {
			return err
		}
		return a.conn.withLink(ctx, func(l *link) error {
			_, err := l.Declare(ctx, t)
			return err
		})
	}))
}

func (a admin) Inspect(ctx context.Context, queue string) (info messaging.QueueInfo, err error) {
	err = a.do(ctx, "inspect", queue, func(ctx context.Context, _ *link, broker driver.Admin) (err error) {
		info, err = broker.Inspect(ctx, queue)
		return err
	})
	return info, err
}

func (a admin) DeadLetters(ctx context.Context, queue string, limit int) (letters []messaging.DeadLetter, err error) {
	err = a.do(ctx, "list dead letters", queue, func(ctx context.Context, _ *link, broker driver.Admin) (err error) {
		if limit < 0 {
			return validate.Errorf("the limit is %d; use 0 for all", limit)
		}
		letters, err = broker.DeadLetters(ctx, queue, limit)
		return err
	})
	return letters, err
}

func (a admin) Replay(ctx context.Context, queue string, ids ...string) (int, error) {
	return a.count(ctx, "replay", queue, func(ctx context.Context, broker driver.Admin) (int, error) {
		return broker.Replay(ctx, queue, ids...)
	})
}

func (a admin) Discard(ctx context.Context, queue string, ids ...string) (int, error) {
	return a.count(ctx, "discard", queue, func(ctx context.Context, broker driver.Admin) (int, error) {
		return broker.Discard(ctx, queue, ids...)
	})
}

func (a admin) Purge(ctx context.Context, queue string) (int, error) {
	return a.count(ctx, "purge", queue, func(ctx context.Context, broker driver.Admin) (int, error) {
		return broker.Purge(ctx, queue)
	})
}

func (a admin) Unbind(ctx context.Context, b messaging.Binding) error {
	if err := errors.Join(validate.Binding(b), a.conn.lacks(driver.Exchanges, "exchanges")); err != nil {
		return failure("unbind", b.Exchange, err)
	}
	return a.do(ctx, "unbind", b.Exchange, func(ctx context.Context, _ *link, broker driver.Admin) error {
		return broker.Unbind(ctx, b)
	})
}

func (a admin) DeleteQueue(ctx context.Context, queue string) error {
	return a.do(ctx, "delete queue", queue, func(ctx context.Context, _ *link, broker driver.Admin) error {
		return broker.DeleteQueue(ctx, queue)
	})
}

func (a admin) DeleteExchange(ctx context.Context, exchange string) error {
	if err := a.conn.lacks(driver.Exchanges, "exchanges"); err != nil {
		return failure("delete exchange", exchange, err)
	}
	return a.do(ctx, "delete exchange", exchange, func(ctx context.Context, _ *link, broker driver.Admin) error {
		return broker.DeleteExchange(ctx, exchange)
	})
}
