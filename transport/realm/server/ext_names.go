package server

import (
	"cmp"
	"sync"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

func decodeName(f ext.Frame) (name ext.Name, err error) {
	if err := f.Decode(&name); err != nil {
		return name, err
	}
	if name.Role != messaging.RoleProducer && name.Role != messaging.RoleConsumer {
		return name, validate.Errorf("a name is a producer's or a consumer's, not a %v's", name.Role)
	}
	return name, validate.RequiredName("Name", name.Name)
}

// An extClaim gives up a name.
type extClaim func()

func (release extClaim) release() { release() }

func (c *extClient) claim(f ext.Frame) (ext.Body, error) {
	name, err := decodeName(f)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(c.permitClaim(name.Role), c.grant.checkName(name.Name)); err != nil {
		return nil, err
	}
	if _, held := c.names[name]; held {
		return nil, validate.Errorf("this connection holds the name %q already", name.Name)
	}
	if limit := c.server.limits.MaxNames; len(c.names) >= limit {
		c.server.refused(reasonNames)
		return nil, validate.Errorf("this connection has the server's limit of %d names; close some publishers or consumers, or raise limits.max_names", limit)
	}
	release, err := c.session.Claim(name.Role, name.Name)
	if err != nil {
		return nil, err
	}
	withdraw := c.peer.announce(name.Role, name.Name)
	c.names[name] = struct{}{}
	c.handles[f.ID] = extClaim(func() {
		delete(c.names, name)
		withdraw()
		release()
	})
	return nil, nil
}

func (c *extClient) holdsConsumerName(name string) bool {
	_, held := c.names[ext.Name{Role: messaging.RoleConsumer, Name: name}]
	return held
}

// An extWatch tells the client of a name's changes.
type extWatch struct {
	extFeed
	feeds *extFeeds
	id    uint64
	stop  func()

	mu     sync.Mutex
	untold []bool
}

func (c *extClient) watch(f ext.Frame) (ext.Body, error) {
	name, err := decodeName(f)
	if err = cmp.Or(err, c.roomForSubscription()); err != nil {
		return nil, err
	}
	w := &extWatch{feeds: &c.feeds, id: f.ID}
	if w.stop, err = c.session.Watch(name.Role, name.Name, w.changed); err != nil {
		return nil, err
	}
	c.handles[w.id] = w
	c.feeds.open(&w.extFeed, w.pull)
	return nil, nil
}

func (w *extWatch) changed(online bool) {
	const maxUntold = 16
	w.mu.Lock()
	if len(w.untold) == maxUntold { // a client that lags misses a change and its reverse
		w.untold = w.untold[:maxUntold-2]
	}
	w.untold = append(w.untold, online)
	w.mu.Unlock()
	w.feeds.ready(&w.extFeed)
}

func (w *extWatch) pull(dst []byte) (_ []byte, more bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, online := range w.untold {
		var state ext.Number
		if online {
			state = 1
		}
		dst = ext.Append(dst, ext.TypePresence, w.id, &state)
	}
	w.untold = w.untold[:0]
	return dst, false
}

func (w *extWatch) release() {
	w.stop()
	w.feeds.close(&w.extFeed)
}
