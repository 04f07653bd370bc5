package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
)

type consumer struct {
	conn          *connection
	cfg           messaging.ConsumerConfig
	name          *claim
	subscribing   *scope
	subscriptions set[*subscription]
	ownQueues     set[string] // those derived for this consumer alone, and in use
	shutdown      *shutdown
}

func (c *connection) Consumer(ctx context.Context, cfg messaging.ConsumerConfig) (messaging.Consumer, error) {
	co := &consumer{conn: c, cfg: cfg, subscribing: newScope()}
	err := c.intake.run(ctx, func(ctx context.Context) (err error) {
		if err := cmp.Or(validate.Name("Name", cfg.Name), validate.Name("ID", cfg.ID)); err != nil {
			return err
		}
		if co.name, err = c.claim(ctx, messaging.RoleConsumer, cfg.Name); err != nil {
			return err
		}
		co.shutdown = newShutdown(c.shutdown.cleanup)
		c.consumers.add(co)
		return nil
	})
	if err != nil {
		return nil, failure("consumer", cfg.Name, err)
	}
	return co, nil
}

func (co *consumer) Subscribe(ctx context.Context, cfg messaging.SubscriptionConfig, h messaging.Handler) (messaging.Subscription, error) {
	var s *subscription
	err := co.subscribing.run(ctx, func(ctx context.Context) error {
		if h == nil {
			return validate.Errorf("the Handler is nil")
		}
		src, err := co.source(cfg)
		if err != nil {
			return err
		}
		s, err = co.subscribe(ctx, src, h)
		if err == nil && cfg.NoAck && cfg.Retry != (messaging.RetryPolicy{}) {
			s.report(messaging.EventWarning, "", errors.New("NoAck never retries, so Retry has no effect"))
		}
		return err
	})
	if err != nil {
		return nil, failure("subscribe", cmp.Or(cfg.Queue, cfg.Topic, cfg.From), err)
	}
	return s, nil
}

func (co *consumer) ClearSubscriptions(ctx context.Context) error {
	all := co.subscriptions.list()
	if co.isHandler(ctx) {
		for _, s := range all {
			s.closeInBackground()
		}
		return nil
	}
	return closeFor(ctx, "clear subscriptions", co.cfg.Name, func(ctx context.Context) error { return closeAll(ctx, all) })
}

func (co *consumer) Close(ctx context.Context) error {
	return closeFor(ctx, "close consumer", co.cfg.Name, co.close)
}

func (co *consumer) halt() {
	for _, s := range co.subscriptions.list() {
		s.halt()
	}
}

func (co *consumer) close(ctx context.Context) error {
	co.halt()
	return co.shutdown.run(ctx, co.isHandler(ctx), func(patience, cleanup context.Context) error {
		defer co.conn.consumers.remove(co)
		co.subscribing.shut()
		err := closeAll(patience, co.subscriptions.list())
		return errors.Join(err, co.name.release(cleanup))
	})
}

// isHandler reports whether ctx is that of one of this consumer's handlers.
func (co *consumer) isHandler(ctx context.Context) bool {
	s := handlerOf(ctx)
	return s != nil && s.consumer == co
}
