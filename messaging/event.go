package messaging

// An Event is something that happened to a connection or its subscriptions.
type Event struct {
	Kind      EventKind
	Queue     string // the subscription's queue, if it concerns one
	MessageID string // the message, if it concerns one
	Err       error  // the cause, if it is a failure
}

// An EventKind says what happened.
type EventKind int

// The kinds of Event.
const (
	EventConnected          EventKind = iota + 1 // first, and after each outage
	EventDisconnected                            // the link dropped
	EventConnectFailed                           // an attempt to connect failed; another follows
	EventBlocked                                 // the broker takes no publishes
	EventUnblocked                               // it takes them again
	EventSubscribed                              // a subscription runs, first or again
	EventSubscriptionFailed                      // it stopped; it is set up again unless it is Done
	EventRestoreFailed                           // a name, topology or watch is not back yet
	EventHandlerFailed                           // an error, a panic or an AckTimeout
	EventDeadLettered                            // a message was dropped or used up its attempts
	EventWarning                                 // trouble that is being worked around, or a setting with no effect
)

// String returns the kind in words, as the log has it.
func (k EventKind) String() string {
	return nameOf(k, "EventKind", "", "connected", "disconnected", "connect failed", "blocked", "unblocked",
		"subscribed", "subscription failed", "restore failed", "handler failed", "dead-lettered", "warning")
}
