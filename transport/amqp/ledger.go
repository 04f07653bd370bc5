package amqp

import "github.com/rabbitmq/amqp091-go"

// A held is a message that the broker has delivered and still answers for.
type held struct {
	amqp091.Delivery
	suspect bool // it came from the queue of suspects
	out     bool // it has gone to Next, and is not settled
}

// A ledger tracks a channel's delivery tags, to acknowledge many in one frame.
type ledger struct {
	open   map[uint64]*held
	seen   uint64              // every tag up to this one has arrived
	ahead  map[uint64]struct{} // later tags that have: a get overtakes deliveries
	oldest uint64              // every tag below this one is closed
}

func newLedger() ledger {
	return ledger{open: map[uint64]*held{}, ahead: map[uint64]struct{}{}, oldest: 1}
}

func (g *ledger) add(h *held) {
	g.open[h.DeliveryTag] = h
	if h.DeliveryTag != g.seen+1 {
		g.ahead[h.DeliveryTag] = struct{}{}
		return
	}
	for g.seen++; len(g.ahead) > 0; g.seen++ {
		if _, ok := g.ahead[g.seen+1]; !ok {
			break
		}
		delete(g.ahead, g.seen+1)
	}
}

// acknowledge closes tags. Those that no open message precedes take one
// cumulative ack, and the others one each.
func (g *ledger) acknowledge(tags []uint64, ack func(tag uint64, multiple bool)) {
	for _, tag := range tags {
		delete(g.open, tag)
	}
	for g.oldest <= g.seen && g.open[g.oldest] == nil {
		g.oldest++
	}
	var prefix uint64
	for _, tag := range tags {
		if tag < g.oldest {
			prefix = max(prefix, tag)
		}
	}
	if prefix > 0 {
		ack(prefix, true)
	}
	for _, tag := range tags {
		if tag > prefix {
			ack(tag, false)
		}
	}
}
