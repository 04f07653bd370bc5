package server

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// A command is the body of any signed command.
type command struct {
	Command string `json:"command"`
	Realm   string `json:"realm"`

	RequestID string `json:"request_id"`
	Approved  *bool  `json:"approved"`
	Role      Role   `json:"role"`
	Reason    string `json:"reason"`

	MsgID      string `json:"msg_id"`
	MsgIDCamel string `json:"msgId"`
	ID         string `json:"id"`
	Limit      int    `json:"limit"`

	Token      string `json:"token"`
	TokenHash  string `json:"token_hash"`
	ClientID   string `json:"client_id"`
	ClientName string `json:"client_name"`
	AllowAdmin bool   `json:"allow_admin"`

	Key               *string `json:"key"`
	ManagerKey        *string `json:"manager_key"`
	Required          *bool   `json:"required"`
	RequireKey        *bool   `json:"require_key"`
	RequireAcceptance *bool   `json:"require_acceptance"`
}

type commandFunc func(*Server, signer, command) (object, error)

// management lists the commands of AUTH_MANAGEMENT_COMMAND.
var management = map[string]struct {
	run         commandFunc
	forManagers bool // a realm's manager key may sign it, for that realm
}{
	"get":                   {run: (*Server).settings},
	"stats":                 {run: func(s *Server, _ signer, _ command) (object, error) { return object{"stats": s.stats()}, nil }},
	"list_requests":         {run: (*Server).listRequests, forManagers: true},
	"issue_token":           {run: (*Server).issueToken, forManagers: true},
	"dlq_list":              {run: func(s *Server, _ signer, c command) (object, error) { return s.deadLetters(c.realm(), c.Limit) }},
	"dlq_replay":            {run: (*Server).replayDeadLetter},
	"dlq_discard":           {run: (*Server).discardDeadLetter},
	"revoke_token":          {run: (*Server).revokeToken},
	"add_realm":             {run: (*Server).addRealm},
	"set_realm_key":         {run: (*Server).setRealmKey, forManagers: true},
	"set_realm_acceptance":  {run: setRequirement("require_acceptance"), forManagers: true},
	"set_realm_auth":        {run: setRequirement("required")},
	"set_realm_manager_key": {run: (*Server).setManagerKey},
}

func (c command) realm() string { return cmp.Or(c.Realm, defaultRealm) }

func errNotManager(realm string) error {
	return refuse(http.StatusForbidden, "This key does not manage realm '%.255s'", realm)
}

func errNoRealm(code int, realm string) error {
	return refuse(code, "Realm '%.255s' is not configured", realm)
}

// signed makes the handler of a signed event. Its reply goes to the event's
// ack id or, without one, is sent as an event.
func signed(run commandFunc, okEvent, failEvent string) func(*client, event) {
	return func(c *client, e event) {
		reply, err := c.runSigned(e, run)
		name := okEvent
		if err != nil {
			name, reply = failEvent, failure(err)
		} else {
			reply["ok"] = true
		}
		if c.answer(e, reply); e.ackID == sio.NoAck {
			c.emit(name, reply)
		}
	}
}

// maxCommandSize bounds the cost of a proof, which is tried with every secret.
const maxCommandSize = 16 << 10

func (c *client) runSigned(e event, run commandFunc) (object, error) {
	if len(e.arg) > maxCommandSize {
		c.server.refused(reasonSize)
		return nil, refuse(http.StatusRequestEntityTooLarge, "A signed command may have %d bytes", maxCommandSize)
	}
	var envelope sio.Signed
	by, err := signer{}, errBadProof
	if json.Unmarshal(e.arg, &envelope) == nil {
		by, err = c.server.auth.verify(e.name, envelope)
	}
	if err != nil {
		c.refuseAdmission(err)
		return nil, err
	}
	c.unadmittedBytes.Store(0)
	c.awaitAdmission(c.server.limits.AuthTimeout)
	var cmd command
	if sio.Truthy(envelope.Body) {
		if err := decodeStrictly(envelope.Body, &cmd); err != nil {
			return nil, refuse(http.StatusBadRequest, "The command's body, %v", err)
		}
	}
	reply, err := run(c.server, by, cmd)
	c.log.Info("signed command", zap.String("event", e.name), zap.String("command", cmd.Command), zap.String("realm", cmd.Realm),
		zap.String("request", cmd.RequestID), zap.Bool("admin", by.admin), zap.Error(err))
	return reply, err
}

func (s *Server) manage(by signer, cmd command) (object, error) {
	spec, ok := management[cmd.Command]
	switch {
	case !ok:
		return nil, refuse(http.StatusBadRequest, "Command %.64q is not implemented; the commands are %s", cmd.Command, strings.Join(slices.Sorted(maps.Keys(management)), ", "))
	case !by.admin && !spec.forManagers:
		return nil, refuse(http.StatusForbidden, "Command %s needs an admin token", cmd.Command)
	}
	return spec.run(s, by, cmd)
}

// settings describes what by manages, with no secret.
func (s *Server) settings(by signer, _ command) (object, error) {
	p := s.auth.policy.Load()
	realms, tokens := object{}, []object{}
	for name, r := range p.realms {
		if by.manages(name) {
			realms[name] = object{
				"required": !isFalse(r.Required), "require_key": !isFalse(r.RequireKey), "require_acceptance": !isFalse(r.RequireAcceptance),
				"key_configured": r.Key != "", "manager_key_configured": r.ManagerKey != "", "allow_anonymous": r.AllowAnonymous,
			}
		}
	}
	for _, hash := range slices.Sorted(maps.Keys(p.tokens)) {
		if t := p.tokens[hash]; by.admin && !p.revoked[hash] {
			tokens = append(tokens, object{"token_hash": hash, "realm": t.Realm, "role": t.Role, "client_id": t.ClientID, "client_name": t.ClientName})
		}
	}
	return object{"settings": object{"enabled": p.enabled, "jwt_secret_configured": p.jwtSecret != "", "realms": realms, "tokens": tokens}}, nil
}

// changeAccess changes the policy, and closes the connections that it no
// longer admits as they are.
func (s *Server) changeAccess(by signer, plan func(*policy) (changes, error)) (object, error) {
	if err := s.auth.change(plan); err != nil {
		return nil, err
	}
	for _, p := range s.livePeers() {
		_ = p.readmit() // it tells the client itself
	}
	return s.settings(by, command{})
}

// issueToken accepts a token that the signer made, and of which it sends only
// the hash.
func (s *Server) issueToken(by signer, cmd command) (object, error) {
	if !by.manages(cmd.realm()) {
		return nil, errNotManager(cmd.realm())
	}
	hash, err := parseHash(cmd.TokenHash)
	if err != nil {
		return nil, err
	}
	t := knownToken{identity: identity{cmd.realm(), cmp.Or(cmd.Role, RoleBoth)}, ClientID: cmd.ClientID, ClientName: cmd.ClientName}
	return object{"token_hash": hash}, s.acceptToken(hash, t)
}

func parseHash(text string) (string, error) {
	sum, err := hex.DecodeString(text)
	if err != nil || len(sum) != sha256.Size {
		return "", refuse(http.StatusBadRequest, "token_hash must be a SHA-256 in hexadecimal")
	}
	return hex.EncodeToString(sum), nil
}

func (s *Server) revokeToken(by signer, cmd command) (object, error) {
	return s.changeAccess(by, func(p *policy) (changes, error) {
		hashes, err := p.findTokens(cmd)
		settings := make(changes)
		for _, hash := range hashes {
			t, known := p.tokens[hash]
			if t.isAdmin() && !cmd.AllowAdmin {
				return nil, refuse(http.StatusForbidden, "That is an admin token; set allow_admin to revoke it")
			}
			if settings[revokedKey+hash] = encode(true); known && !t.configured {
				settings[approvedKey+hash] = nil
			}
		}
		return settings, err
	})
}

// findTokens returns the hashes of the tokens that cmd names. A hash that is
// not known may be that of a JWT.
func (p *policy) findTokens(cmd command) (hashes []string, err error) {
	switch {
	case cmd.Token != "":
		hash := hashOf(cmd.Token)
		_, known := p.tokens[hash]
		if known || p.revoked[hash] || isJWT(cmd.Token) {
			hashes = append(hashes, hash)
		}
	case cmd.TokenHash != "":
		hash, err := parseHash(cmd.TokenHash)
		return []string{hash}, err
	case cmd.Realm != "" && cmd.ClientID != "":
		for hash, t := range p.tokens {
			if t.Realm == cmd.Realm && t.ClientID == cmd.ClientID {
				hashes = append(hashes, hash)
			}
		}
	default:
		return nil, refuse(http.StatusBadRequest, "revoke_token needs token, token_hash, or realm and client_id")
	}
	if hashes == nil {
		return nil, refuse(http.StatusNotFound, "No such token")
	}
	return hashes, nil
}

func (s *Server) addRealm(by signer, cmd command) (object, error) {
	if err := checkRealmName(cmd.Realm); err != nil {
		return nil, refuse(http.StatusBadRequest, "%v", err)
	}
	return s.setRealm(by, cmd.Realm, map[string]any{
		addedField: true, "key": cmd.Key, "manager_key": cmd.ManagerKey,
		"required": cmd.Required, "require_key": cmd.RequireKey, "require_acceptance": cmd.RequireAcceptance,
	})
}

func (s *Server) setRealmKey(by signer, cmd command) (object, error) {
	// A new key is required unless the command says otherwise.
	return s.setRealm(by, cmd.Realm, map[string]any{"key": cmd.Key, "require_key": cmd.RequireKey})
}

func (s *Server) setManagerKey(by signer, cmd command) (object, error) {
	return s.setRealm(by, cmd.Realm, map[string]any{"manager_key": cmd.ManagerKey})
}

func setRequirement(field string) commandFunc {
	return func(s *Server, by signer, cmd command) (object, error) {
		if cmd.Required == nil {
			return nil, refuse(http.StatusBadRequest, "required must be true or false")
		}
		return s.setRealm(by, cmd.Realm, map[string]any{field: cmd.Required})
	}
}

func (s *Server) setRealm(by signer, name string, fields map[string]any) (object, error) {
	if !by.manages(name) {
		return nil, errNotManager(name)
	}
	return s.changeAccess(by, func(p *policy) (changes, error) {
		realm, exists := p.realms[name]
		if _, adding := fields[addedField]; adding && exists {
			return nil, refuse(http.StatusConflict, "Realm '%s' already exists", name)
		} else if !adding && !exists {
			return nil, errNoRealm(http.StatusNotFound, name)
		}
		for field, value := range fields {
			realm = withField(realm, field, encode(value))
		}
		if err := realm.validate(); err != nil {
			return nil, refuse(http.StatusBadRequest, "%v", err)
		}
		return s.auth.realmChanges(name, fields), nil
	})
}
