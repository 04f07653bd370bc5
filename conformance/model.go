package conformance

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ferrymq/ferry/messaging"
)

// modelAttempts is the MaxAttempts of the model test's subscriptions.
const modelAttempts = 3

// A modelQueue is the reference model of one queue. It does not predict what
// comes next, as brokers may differ there. It knows which deliveries may come,
// and which messages must.
type modelQueue struct {
	name     string
	patterns []string

	allowed map[modelDelivery]int // each may come this many more times
	owed    map[int]bool          // the messages that have had no final settlement
	// The messages up to unorderedTo may have been handed back.
	unorderedTo int
	// A message is among the dead letters between mustBeDead and mayBeDead times.
	mustBeDead, mayBeDead map[int]int
	handBacks             int
}

// A modelDelivery is one attempt at a message, which is known by its place in
// the order of publishing.
type modelDelivery struct{ message, attempt int }

func (d modelDelivery) String() string {
	return fmt.Sprintf("message %d, attempt %d", d.message, d.attempt)
}

// A modelConsumer is the reference model of a subscription on one link.
type modelConsumer struct {
	queue    *modelQueue
	prefetch int

	held       []modelDelivery
	settled    []modelDelivery // the broker may not know yet
	killed     []int           // those of them that are to be dead letters
	newestSeen int
}

// A violation is an outcome that the model does not allow.
type violation struct {
	promise promise
	what    string
}

func newModelQueue(name string) *modelQueue {
	return &modelQueue{
		name: name, allowed: map[modelDelivery]int{}, owed: map[int]bool{},
		mustBeDead: map[int]int{}, mayBeDead: map[int]int{},
	}
}

func (q *modelQueue) hears(topic string) bool {
	return slices.ContainsFunc(q.patterns, func(pattern string) bool {
		return matches(strings.Split(pattern, "/"), strings.Split(topic, "/"))
	})
}

func matches(pattern, topic []string) bool {
	switch {
	case len(pattern) == 0:
		return len(topic) == 0
	case pattern[0] == "#":
		return true
	default:
		return len(topic) > 0 && (pattern[0] == "+" || pattern[0] == topic[0]) && matches(pattern[1:], topic[1:])
	}
}

func (q *modelQueue) publish(message int, isConfirmed bool) {
	q.allowed[modelDelivery{message, 1}]++
	if isConfirmed {
		q.owed[message] = true
	}
}

func (c *modelConsumer) deliver(d modelDelivery, redelivered bool) *violation {
	q := c.queue
	_, routed := q.allowed[modelDelivery{d.message, 1}]
	left, reached := q.allowed[d]
	// Until a broker sees that a consumer has left, it may send it later messages too.
	handedBack := d.message <= q.unorderedTo || redelivered && q.handBacks > 0
	inOrder := d.attempt == 1 && !handedBack
	switch {
	case !routed:
		return &violation{atLeastOnce, "was not routed to this queue"}
	case !reached:
		return &violation{attempts, "is an attempt that no failure called for"}
	case left == 0:
		return &violation{sharing, "came again, though it was not lost or handed back"}
	case inOrder && d.message < c.newestSeen:
		return &violation{ordering, fmt.Sprintf("came after message %d", c.newestSeen)}
	case len(c.held) == c.prefetch:
		return &violation{settling, fmt.Sprintf("exceeds a prefetch of %d", c.prefetch)}
	}
	if inOrder {
		c.newestSeen = d.message
	}
	q.allowed[d]--
	c.held = append(c.held, d)
	return nil
}

// settle settles the held delivery at index i.
func (c *modelConsumer) settle(i int, st status) {
	q, d := c.queue, c.held[i]
	c.held = slices.Delete(c.held, i, i+1)
	c.settled = append(c.settled, d)
	if st == messaging.Requeue && d.attempt < modelAttempts {
		q.allowed[modelDelivery{d.message, d.attempt + 1}]++
		return
	}
	delete(q.owed, d.message)
	if st != messaging.Ack {
		q.mayBeDead[d.message]++
		c.killed = append(c.killed, d.message)
	}
}

// flush is a Close that finished: every settlement has taken effect.
func (c *modelConsumer) flush() {
	for _, message := range c.killed {
		c.queue.mustBeDead[message]++
	}
	c.settled, c.killed = nil, nil
}

// leave ends the consumer's time on a link, when published messages have been
// published. What it held comes again, and so may what it had not flushed.
func (c *modelConsumer) leave(published int) {
	for _, d := range slices.Concat(c.held, c.settled) {
		c.queue.allowed[d]++
	}
	c.queue.unorderedTo = published
	c.queue.handBacks++
	c.held, c.settled, c.killed = nil, nil, nil
}

// lose is leave with no goodbye. A consumer may be what moves retries back to
// their queue, so any of those may come twice.
func (c *modelConsumer) lose(published int) {
	for d := range c.queue.allowed {
		if d.attempt > 1 {
			c.queue.allowed[d]++
		}
	}
	c.leave(published)
}

// due returns a message that must reach one of the queue's consumers with
// nothing more being done, if there is one.
func (q *modelQueue) due(consumers []*modelConsumer) (message int, ok bool) {
	if !slices.ContainsFunc(consumers, func(c *modelConsumer) bool { return len(c.held) < c.prefetch }) {
		return 0, false
	}
	for owed := range q.owed {
		held := slices.ContainsFunc(consumers, func(c *modelConsumer) bool {
			return slices.ContainsFunc(c.held, func(d modelDelivery) bool { return d.message == owed })
		})
		if !held && (!ok || owed < message) {
			message, ok = owed, true
		}
	}
	return message, ok
}

// checkDead checks how often each message is among the dead letters.
func (q *modelQueue) checkDead(found map[int]int) *violation {
	for message, n := range found {
		if n > q.mayBeDead[message] {
			return &violation{deadLetters, fmt.Sprintf("message %d is a dead letter %d times; want at most %d", message, n, q.mayBeDead[message])}
		}
	}
	for message, n := range q.mustBeDead {
		if found[message] < n {
			return &violation{deadLetters, fmt.Sprintf("message %d is a dead letter %d times; want at least %d", message, found[message], n)}
		}
	}
	return nil
}
