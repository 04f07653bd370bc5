package broker

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/ferrymq/ferry/messaging"
)

// Declare creates t. If t has an unnamed queue, it returns the name that the
// Broker chose.
func (s *Session) Declare(t messaging.Topology) (generated string, err error) {
	if err := s.lock(); err != nil {
		return "", err
	}
	defer s.b.unlock()
	for _, spec := range t.Exchanges {
		if err := s.b.declareExchange(spec); err != nil {
			return "", err
		}
	}
	for _, spec := range t.Queues {
		if spec.Name == "" {
			generated = "amq.gen-" + rand.Text()
			spec.Name, spec.Exclusive = generated, true
			_, err = s.createQueue(spec)
		} else {
			err = s.declareQueue(spec)
		}
		if err != nil {
			return "", err
		}
	}
	for _, spec := range t.Bindings {
		if spec.ToExchange == "" {
			spec.Queue = cmp.Or(spec.Queue, generated)
			if _, err := s.queue(spec.Queue); err != nil {
				return "", err
			}
		}
		if spec.Arguments, err = ownArguments(spec.Arguments); err != nil {
			return "", err
		}
		if err := s.b.bind(bindingSpec{Binding: spec}); err != nil {
			return "", err
		}
	}
	return generated, nil
}

func checkUnreserved(kind, name string) error {
	if strings.HasPrefix(name, "amq.") {
		return fmt.Errorf(`%w: the name of %s %q begins with "amq.", which is the broker's own`, messaging.ErrInvalid, kind, name)
	}
	return nil
}

func (b *Broker) declareExchange(spec messaging.Exchange) (err error) {
	spec.Type = cmp.Or(spec.Type, "direct")
	x := b.exchanges[spec.Name]
	switch {
	case spec.Passive && x == nil:
		return noExchange(spec.Name)
	case spec.Passive:
		return nil
	case x != nil:
		c := comparison{owner: fmt.Sprintf("exchange %q", spec.Name)}
		c.setting("Type", x.spec.Type, spec.Type)
		c.setting("Transient", x.spec.Transient, spec.Transient)
		c.setting("AutoDelete", x.spec.AutoDelete, spec.AutoDelete)
		c.setting("Internal", x.spec.Internal, spec.Internal)
		c.arguments(x.spec.Arguments, spec.Arguments)
		return c.err
	}
	if err := checkUnreserved("exchange", spec.Name); err != nil {
		return err
	}
	if spec.Arguments, err = ownArguments(spec.Arguments); err != nil {
		return err
	}
	if x, err = newExchange(spec); err != nil {
		return err
	}
	b.exchanges[spec.Name] = x
	if !spec.Transient {
		b.define(exchangeKey+spec.Name, encodeDefinition(spec))
	}
	return nil
}

func (s *Session) declareQueue(spec messaging.Queue) error {
	if s.b.queues[spec.Name] == nil && !spec.Passive {
		if err := checkUnreserved("queue", spec.Name); err != nil {
			return err
		}
		_, err := s.createQueue(spec)
		return err
	}
	q, err := s.queue(spec.Name)
	if err != nil {
		return err
	}
	q.renew()
	if spec.Passive {
		return nil
	}
	c := comparison{owner: fmt.Sprintf("queue %q", spec.Name)}
	c.setting("Exclusive", q.spec.Exclusive, spec.Exclusive)
	c.setting("Transient", q.spec.Transient || q.spec.Exclusive, spec.Transient || spec.Exclusive)
	c.setting("AutoDelete", q.spec.AutoDelete, spec.AutoDelete)
	c.setting("Expires (x-expires)", q.spec.Expires, spec.Expires)
	c.setting("MaxLength (x-max-length)", q.spec.MaxLength, spec.MaxLength)
	c.arguments(q.spec.Arguments, spec.Arguments)
	return c.err
}

func (s *Session) createQueue(spec messaging.Queue) (_ *queue, err error) {
	b := s.b
	if len(b.queues) >= b.opts.MaxQueues {
		return nil, fmt.Errorf("%w: the broker has its limit of %d queues; delete some, or raise the limit", messaging.ErrInvalid, b.opts.MaxQueues)
	}
	if spec.Arguments, err = ownArguments(spec.Arguments); err != nil {
		return nil, err
	}
	limits, err := limitsOf(spec)
	if err != nil {
		return nil, err
	}
	spec.Name = strings.Clone(spec.Name)
	q := b.addQueue(b.nextID(), spec, limits)
	if spec.Exclusive {
		q.owner = s
		s.exclusive[q] = struct{}{}
	}
	if q.kept {
		b.define(queueKey+spec.Name, encodeDefinition(storedQueue{q.id, spec}))
	}
	return q, nil
}
