package amqp

import (
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/rabbitmq/amqp091-go"
)

// TestLedgerAcknowledgesExactlyWhatWasSettled plays a broker, which closes the
// channel at an ack for a tag that it does not hold.
func TestLedgerAcknowledgesExactlyWhatWasSettled(t *testing.T) {
	for seed := range uint64(200) {
		random, g := rand.New(rand.NewPCG(seed, 0)), newLedger()
		unacked := map[uint64]bool{} // at the broker; true once settled
		var sent uint64
		var inTransit, received []uint64
		take := func(from *[]uint64) uint64 {
			i := random.IntN(min(len(*from), 3))
			tag := (*from)[i]
			*from = append((*from)[:i], (*from)[i+1:]...)
			return tag
		}
		for range 100 {
			for range random.IntN(5) {
				sent++
				unacked[sent], inTransit = false, append(inTransit, sent)
			}
			for range random.IntN(len(inTransit) + 1) {
				tag := take(&inTransit)
				g.add(&held{Delivery: amqp091.Delivery{DeliveryTag: tag}})
				received = append(received, tag)
			}
			var settled []uint64
			for range random.IntN(len(received) + 1) {
				tag := take(&received)
				unacked[tag], settled = true, append(settled, tag)
			}
			g.acknowledge(settled, func(tag uint64, multiple bool) {
				if _, ok := unacked[tag]; !ok {
					t.Fatalf("seed %d: an ack for the unknown tag %d", seed, tag)
				}
				maps.DeleteFunc(unacked, func(other uint64, done bool) bool {
					covered := other == tag || multiple && other < tag
					if covered && !done {
						t.Fatalf("seed %d: the ack of %d covers %d, which is not settled", seed, tag, other)
					}
					return covered
				})
			})
			if len(unacked) != len(inTransit)+len(received) {
				t.Fatalf("seed %d: a settled tag was not acknowledged", seed)
			}
		}
	}
}

func TestLedgerAcknowledgesAPrefixInOneFrame(t *testing.T) {
	g, frames := newLedger(), 0
	for _, tag := range []uint64{2, 1, 3, 4} {
		g.add(&held{Delivery: amqp091.Delivery{DeliveryTag: tag}})
	}
	g.acknowledge([]uint64{3, 1, 2}, func(uint64, bool) { frames++ })
	if frames != 1 {
		t.Errorf("got %d frames; want 1", frames)
	}
}
