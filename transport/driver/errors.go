package driver

import (
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/messaging"
)

// ErrLinkDown reports a call that failed because its link has ended.
var ErrLinkDown = errors.New("link down")

// NoQueue is the error for a message to a missing queue.
func NoQueue(name string) error {
	return fmt.Errorf("%w: queue %q does not exist; subscribe to it first, or declare it in the publisher's Topology", messaging.ErrNoRoute, name)
}

// NoExchange is the error for a message to a missing exchange.
func NoExchange(name string) error {
	return fmt.Errorf("%w: exchange %q %w; declare it in the publisher's Topology", messaging.ErrNoRoute, name, messaging.ErrNotFound)
}

// ErrUnrouted is the error for a mandatory message that reached no queue.
var ErrUnrouted = fmt.Errorf("%w: no subscription or binding matches", messaging.ErrNoRoute)
