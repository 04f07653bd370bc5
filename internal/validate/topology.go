package validate

import (
	"cmp"
	"slices"

	"github.com/ferrymq/ferry/messaging"
)

// HasUnnamedQueue reports whether t leaves a queue for the broker to name.
func HasUnnamedQueue(t messaging.Topology) bool {
	return slices.ContainsFunc(t.Queues, func(q messaging.Queue) bool { return q.Name == "" })
}

// Topology checks t, which may have one unnamed queue.
func Topology(t messaging.Topology) error {
	for _, x := range t.Exchanges {
		if err := cmp.Or(RequiredName("Exchange.Name", x.Name), Name("Exchange.Type", x.Type)); err != nil {
			return err
		}
	}
	unnamed := false
	for _, q := range t.Queues {
		if err := cmp.Or(Name("Queue.Name", q.Name), Duration("Queue.Expires", q.Expires)); err != nil {
			return err
		}
		switch {
		case q.MaxLength < 0:
			return Errorf("queue %q: MaxLength is negative", q.Name)
		case q.Name == "" && q.Passive:
			return Errorf("a Passive queue needs a Name")
		case q.Name == "" && unnamed:
			return Errorf("a Topology can have only one queue with no Name")
		}
		unnamed = unnamed || q.Name == ""
	}
	for _, b := range t.Bindings {
		if unnamed && b.Queue == "" && b.ToExchange == "" {
			b.Queue = "(unnamed)"
		}
		if err := Binding(b); err != nil {
			return err
		}
	}
	return nil
}

// Binding checks a binding that names its destination.
func Binding(b messaging.Binding) error {
	if (b.Queue == "") == (b.ToExchange == "") {
		return Errorf("the binding from exchange %.255q needs exactly one of Queue and ToExchange", b.Exchange)
	}
	return cmp.Or(RequiredName("Binding.Exchange", b.Exchange), Name("Binding.Queue", b.Queue),
		Name("Binding.ToExchange", b.ToExchange), text("Binding.RoutingKey", b.RoutingKey))
}
