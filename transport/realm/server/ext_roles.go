package server

import (
	"fmt"
	"strings"

	"github.com/ferrymq/ferry/internal/broker"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// This file says what each role may do on the extension. Any role may watch
// names, inspect queues and declare plain ones.

// permit refuses an action unless the client has one of the rights in need.
func (c *extClient) permit(need rights, action string) error {
	switch {
	case c.grant.may(need):
		return nil
	case need == mayProduce:
		return c.forbid(action, "producer or both")
	case need == mayConsume:
		return c.forbid(action, "consumer or both")
	}
	return c.forbid(action, "manager or admin")
}

func (c *extClient) forbid(action, roles string) error {
	c.server.refused(reasonRole)
	return fmt.Errorf("%w: the role %s may not %s; connect as %s", messaging.ErrUnauthorized, c.grant.role, action, roles)
}

// permitPublish lets a role that may not publish still answer calls. The name
// of a reply queue is random, so it knows only those of its own callers.
func (c *extClient) permitPublish(queue string) error {
	if !c.grant.may(mayProduce) && strings.HasPrefix(queue, broker.ReplyQueuePrefix) {
		if c.grant.realm.broker.IsReplyQueue(queue) {
			return nil
		}
		return driver.NoQueue(queue) // the caller has gone
	}
	return c.permit(mayProduce, "publish, other than to answer a call")
}

func (c *extClient) permitConsume(kind driver.Kind) error {
	if kind == driver.Replies {
		return c.permit(mayProduce, "make calls")
	}
	return c.permit(mayConsume, "consume")
}

func (c *extClient) permitClaim(role messaging.Role) error {
	if role == messaging.RoleProducer {
		return c.permit(mayProduce, "take a publisher's name")
	}
	return c.permit(mayConsume, "take a consumer's name")
}

// permitDeclare guards forwarding, by which a consumer could publish, and a
// producer could divert a queue's messages to its own reply queue.
func (c *extClient) permitDeclare(queues ext.Queues) error {
	for _, q := range queues {
		_, forwards := q.Arguments["x-dead-letter-exchange"]
		if forwards && !q.Passive && (!c.grant.may(mayProduce) || !c.grant.may(mayConsume)) {
			return c.forbid("declare a queue that forwards its dead letters", "both")
		}
	}
	return nil
}

// permitRemove lets a consumer delete only the queues that are derived for one
// consumer alone, as Close and Unsubscribe do.
func (c *extClient) permitRemove(queue string) error {
	if strings.HasPrefix(queue, "ferry.temp.") || strings.HasPrefix(queue, "ferry.durable.") {
		return c.permit(mayConsume, "remove a subscription")
	}
	return c.permit(mayAdminister, "delete a shared queue")
}
