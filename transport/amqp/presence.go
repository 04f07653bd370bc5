package amqp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

const (
	reclaimPoll = 100 * time.Millisecond
	// reclaimGrace is how long a name may stay locked after its token is free.
	reclaimGrace = 2 * time.Second
)

// errGhost reports a name that an earlier link of this connector still locks.
var errGhost = errors.New("the broker has not noticed that the last link is gone")

// A claim is a name held through exclusive queues. One is bound under the name
// for watchers to probe. A consumer also locks a queue named after the name,
// and one named after its connector's token, which tells a lock that its own
// dead link holds from a rival's. While such a ghost has the name, the consumer
// runs as its heir, and rivals leave the name alone even once it is free.
type claim struct {
	link   *link
	name   string
	locks  bool     // the name is a consumer's
	queues []string // those that this link owns, to delete in reverse

	stopReclaiming context.CancelFunc
	reclaimed      chan struct{}
}

func (l *link) Claim(ctx context.Context, role messaging.Role, name string) (func(context.Context) error, error) {
	undo := func(c *claim) { l.warn(fmt.Sprintf("give up the name %q", name), c.release(l.ctx)) }
	c, err := await(ctx, l, func() (*claim, error) {
		c := &claim{link: l, name: name, locks: role == messaging.RoleConsumer}
		err := c.take(ctx, role)
		if err != nil {
			undo(c)
		}
		return c, err
	}, undo)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context) error {
		return l.run(ctx, func() error { return c.release(l.ctx) })
	}, nil
}

func (c *claim) take(ctx context.Context, role messaging.Role) error {
	l := c.link
	var ghost bool
	if c.locks {
		err := c.lock(ctx)
		if ghost = errors.Is(err, errGhost); err != nil && !ghost {
			return err
		}
		l.connector.names.Store(c.name, nil)
	}
	beacon := ownName("presence", newID())
	echoing := Table{"x-dead-letter-exchange": signalExchange, "x-dead-letter-routing-key": echoKey(role, c.name)}
	if err := c.own(ctx, beacon, echoing); err != nil {
		return err
	}
	if err := l.bind(ctx, messaging.Binding{Exchange: signalExchange, Queue: beacon, RoutingKey: presenceKey(role, c.name)}); err != nil {
		return err
	}
	if ghost {
		ctx, cancel := context.WithCancel(l.ctx)
		c.stopReclaiming, c.reclaimed = cancel, make(chan struct{})
		l.spawn(func() { c.reclaim(ctx) })
	}
	return nil
}

// own makes an exclusive queue that drops all that it gets.
func (c *claim) own(ctx context.Context, queue string, args Table) error {
	args[amqp091.QueueMaxLenArg] = int64(0)
	err := c.link.call(ctx, func(ch *channel) error { return ch.declareExclusive(queue, args) })
	if err == nil {
		c.queues = append(c.queues, queue)
	}
	return err
}

// locked reports an exclusive queue that is another socket's, even one whose node is down.
func locked(err error) bool {
	return refused(err, amqp091.ResourceLocked) || refused(err, amqp091.NotFound)
}

func (c *claim) lock(ctx context.Context) error {
	l := c.link
	if err := c.own(ctx, ownName("token-"+l.connector.token, c.name), Table{}); locked(err) {
		return cmp.Or(c.becomeHeir(ctx), errGhost)
	} else if err != nil {
		return err
	}
	taken := fmt.Errorf("%w: another consumer is named %q", messaging.ErrNameTaken, c.name)
	_, wasOurs := l.connector.names.Load(c.name)
	if !wasOurs {
		if _, err := l.inspect(ctx, c.heirQueue()); refused(err, amqp091.ResourceLocked) {
			return taken
		}
	}
	for giveUp := time.Now().Add(reclaimGrace); ; {
		if err := c.own(ctx, ownName("name", c.name), Table{}); !locked(err) {
			return err
		}
		if !wasOurs || time.Now().After(giveUp) {
			return taken
		}
		if err := l.sleep(ctx, reclaimPoll); err != nil {
			return err
		}
	}
}

func (c *claim) heirQueue() string { return ownName("heir", c.name) }

// becomeHeir does nothing while another ghost is the heir.
func (c *claim) becomeHeir(ctx context.Context) error {
	if slices.Contains(c.queues, c.heirQueue()) {
		return nil
	}
	if err := c.own(ctx, c.heirQueue(), Table{}); !locked(err) {
		return err
	}
	return nil
}

// resignAsHeir frees the place for the next link.
func (c *claim) resignAsHeir(ctx context.Context) error {
	i := slices.Index(c.queues, c.heirQueue())
	if i < 0 {
		return nil
	}
	err := c.link.deleteQueues(ctx, c.queues[i])
	if err == nil {
		c.queues = slices.Delete(c.queues, i, i+1)
	}
	return err
}

// reclaim locks the name once the old link lets go. If a rival is quicker it
// ends the link, so that the next one's Claim reports the loss.
func (c *claim) reclaim(ctx context.Context) {
	defer close(c.reclaimed)
	for pause := reclaimPoll; c.link.sleep(ctx, pause) == nil; pause = min(2*pause, time.Second) {
		err := c.lock(ctx)
		if errors.Is(err, errGhost) {
			continue
		}
		if err == nil {
			err = c.resignAsHeir(ctx)
		}
		if err != nil && ctx.Err() == nil {
			c.link.fail(fmt.Errorf("reclaim the name %q: %s", c.name, err.Error()))
		}
		return
	}
}

func (c *claim) release(ctx context.Context) error {
	if c.stopReclaiming != nil {
		c.stopReclaiming()
		if err := c.link.wait(ctx, c.reclaimed); err != nil {
			return err
		}
	}
	for len(c.queues) > 0 {
		last := len(c.queues) - 1
		if err := c.link.deleteQueues(ctx, c.queues[last]); err != nil {
			return err
		}
		if c.queues = c.queues[:last]; last == 0 && c.locks {
			c.link.connector.names.Delete(c.name)
		}
	}
	return nil
}
